//! Responses that are invalid, too large or unterminated.

use std::io::Write;

use tokio::sync::mpsc;

use super::*;
use crate::signal::{
    scrape::{Scraper, exposition::MAX_LABELS, http::MAX_BODY_BYTES, response::MAX_SERIES},
    source::SampleSource,
};

async fn fetch_from(response: Vec<u8>) -> Result<Sample, SourceError> {
    let server = MockServer::with_responses(vec![response]);
    create_sampler(create_settings(&server.get_url(), &[])).fetch_sample().await
}

/// Sends `head`, then `chunk` until the client disconnects or twice the limit is sent. The scraper
/// has no timeout, which would race the size limits on a busy machine.
fn create_endless_scraper(head: &'static str, chunk: Vec<u8>) -> Scraper {
    let server = MockServer::with_handler(move |mut stream| {
        read_request(&mut stream);
        stream.write_all(head.as_bytes()).unwrap();
        for _ in 0..2 * MAX_BODY_BYTES / chunk.len() {
            if stream.write_all(&chunk).is_err() {
                break;
            }
        }
    });
    let url = server.get_url();
    Scraper::new(&url.parse().unwrap(), &create_settings(&url, &[]), Arc::new(LoopbackDial))
        .unwrap()
}

#[tokio::test]
async fn a_response_of_the_wrong_type_is_rejected_with_its_cause() {
    let brotli = build_response("200 OK", "Content-Encoding: br\r\n", "");
    let not_gzip = build_response("200 OK", "Content-Encoding: gzip\r\n", DEPTH_7);
    let truncated_gzip =
        build_response("200 OK", "Content-Encoding: gzip\r\n", &compress_gzip(DEPTH_7)[..30]);
    assert_error(fetch_from(build_ok_response("text/html", "<p>")).await, true, "text/html");
    assert_error(fetch_from(brotli).await, true, "encoded as br");
    assert_error(fetch_from(build_response("404 Not Found", "", "")).await, true, "404");
    assert_error(fetch_from(build_response("503 Busy", "", "")).await, false, "503");
    assert_error(fetch_from(not_gzip).await, false, "gzip is malformed");
    assert_error(fetch_from(truncated_gzip).await, false, "gzip is malformed");
    assert_error(fetch_from(build_ok_response(JSON, "{\"a\":")).await, false, "JSON is malformed");
    assert_error(
        fetch_from(build_ok_response(JSON, "[".repeat(5000))).await,
        false,
        "JSON is malformed",
    );
    assert_error(fetch_from(b"SSH-2.0-OpenSSH\r\n".to_vec()).await, false, "protocol");
    let mut json_for_a_metric = create_scraper(&[r#"{"q": 1}"#], &[("depth", "q")]);
    assert_error(json_for_a_metric.fetch_sample().await, true, "application/json");
}

#[tokio::test]
async fn each_part_of_a_response_has_a_limit() {
    let filler = || vec![b' '; 4096];
    let mut header = create_endless_scraper("HTTP/1.1 200 OK\r\nX: y", filler());
    assert_error(header.fetch_sample().await, false, "headers exceed 64 KiB");
    let mut line = create_endless_scraper("HTTP/1.1 200 OK\r\n\r\n", filler());
    assert_error(line.fetch_sample().await, false, "line of over 64 KiB");
    let mut json = create_endless_scraper(
        "HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n\r\n",
        filler(),
    );
    assert_error(json.fetch_sample().await, false, "JSON exceeds 1 MiB");

    let declared = b"HTTP/1.1 200 OK\r\nContent-Length: 99999999999\r\n\r\n".to_vec();
    assert_error(fetch_from(declared).await, false, "exceeds 64 MiB");
    let tiny_objects = format!("[{}0]", "{\"a\":0},".repeat(10_000));
    assert_error(fetch_from(build_ok_response(JSON, tiny_objects)).await, false, "values");
    let labels = DEPTH_7.replace('{', &format!("{{{}", "a=\"\",".repeat(MAX_LABELS)));
    assert_error(fetch_from(build_ok_response(TEXT, labels)).await, false, "over 64 labels");
    let pools = (0..=MAX_SERIES).map(|n| DEPTH_7.replace("main", &n.to_string()));
    assert_error(
        fetch_from(build_ok_response(TEXT, pools.collect::<String>())).await,
        true,
        "narrow",
    );
}

#[tokio::test]
async fn the_body_limit_applies_before_and_after_decompression() {
    let line = format!("#{}\n", "x".repeat(60_000));
    for mut scraper in [
        create_endless_scraper("HTTP/1.1 200 OK\r\n\r\n", line.clone().into_bytes()),
        create_endless_scraper(
            "HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n\r\n",
            compress_gzip(line.repeat(16)),
        ),
    ] {
        let error = scraper.fetch_sample().await.unwrap_err();
        assert!(error.message.contains("exceeds 64 MiB"), "{error}");
    }
}

#[tokio::test]
async fn a_stalled_response_times_out_and_its_connection_is_closed() {
    let (closed, mut close_events) = mpsc::unbounded_channel();
    let server = MockServer::with_handler(move |mut stream| {
        read_request(&mut stream);
        stream.write_all(b"HTTP/1.1 200 OK\r\n\r\nup 1\n").unwrap();
        closed.send(read_request(&mut stream)).unwrap();
    });
    let mut sampler = create_sampler(create_settings(&server.get_url(), &[]));
    assert_error(sampler.fetch_sample().await, false, "no complete response within 2s");
    assert_eq!(close_events.recv().await, Some(None));
}

#[tokio::test]
async fn label_values_in_errors_are_escaped_and_bounded() {
    let pool = |name: &str| DEPTH_7.replace("main", &format!("\x1b[2J\\n{}", name.repeat(9000)));
    let message = assert_error(
        fetch_from(build_ok_response(TEXT, pool("a") + &pool("b"))).await,
        true,
        "several",
    );
    assert!(!message.contains(char::is_control) && message.len() < 1000, "{message}");
}
