//! TCP, TLS, Unix sockets, encodings and authentication.

use std::{fs, io::Write, os::unix::net::UnixListener, thread};

use tokio::net::TcpSocket;
use tokio_rustls::rustls::{
    ServerConfig, ServerConnection, StreamOwned, crypto::ring, pki_types::PrivateKeyDer,
};

use super::*;

#[tokio::test]
async fn one_connection_is_reused_until_the_server_closes_it() {
    let close_connection = Vec::new();
    let server = MockServer::with_responses(vec![
        build_ok_response(TEXT, DEPTH_7),
        build_ok_response(TEXT, DEPTH_7),
        close_connection,
        build_ok_response(TEXT, DEPTH_7),
    ]);
    let mut sampler = create_sampler(create_settings(&server.get_url(), &[]));
    // Spawning it also shows that the future is `Send`.
    let fetches = tokio::spawn(async move {
        for connections in [1, 1, 2] {
            assert_eq!(sampler.fetch_sample().await.unwrap().depth, Some(7.0));
            assert_eq!(server.count_connections(), connections);
        }
    });
    fetches.await.unwrap();
}

#[tokio::test]
async fn a_body_may_be_chunked_gzipped_or_ended_by_closing() {
    let padded = format!("{}{DEPTH_7}", "filler 1\n".repeat(20_000));
    let mut chunked =
        b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nTransfer-Encoding: chunked\r\n\r\n".to_vec();
    for chunk in compress_gzip(&padded).chunks(7).chain([&[][..]]) {
        chunked.extend([format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat());
    }
    let gzipped = build_response("200 OK", "Content-Encoding: gzip\r\n", compress_gzip(&padded));
    let closing = format!("HTTP/1.0 200 OK\r\n\r\n{padded}").into_bytes();
    let server = MockServer::with_responses(vec![chunked, gzipped, closing]);
    let mut sampler = create_sampler(create_settings(&server.get_url(), &[]));
    for _ in 0..3 {
        assert_eq!(sampler.fetch_sample().await.unwrap().depth, Some(7.0));
    }
}

#[tokio::test]
async fn a_unix_socket_gets_the_path_and_query() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("control.sock");
    let listener = UnixListener::bind(&path).unwrap();
    let server = thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        let request = read_request(&mut stream).unwrap();
        stream.write_all(&build_ok_response(JSON, r#"{"backlog": 7}"#)).unwrap();
        request
    });
    let mut sampler =
        create_sampler(create_settings(&format!("unix:{}:/stats?token=t", path.display()), &[]));
    assert_eq!(sampler.fetch_sample().await.unwrap().depth, Some(7.0));
    assert!(server.join().unwrap().starts_with("GET /stats?token=t HTTP/1.1"));
}

#[tokio::test]
async fn credentials_are_read_again_after_a_401() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "ops:old\r\n").unwrap();
    let server = MockServer::with_responses(vec![
        build_response("401 Unauthorized", "", ""),
        build_ok_response(TEXT, DEPTH_7),
    ]);
    let credentials_file = Some(file.path().to_owned());
    let mut sampler = create_sampler(SourceSettings {
        credentials_file,
        ..create_settings(&server.get_url(), &[])
    });
    assert_error(sampler.fetch_sample().await, true, "--credentials-file");
    fs::write(&file, "fresh\n").unwrap();
    sampler.fetch_sample().await.unwrap();
    let requests = server.get_requests();
    assert!(requests[0].contains("authorization: Basic b3BzOm9sZA=="));
    assert!(requests[1].contains("authorization: Bearer fresh"));
}

#[tokio::test]
async fn secrets_in_the_url_are_sent_but_never_shown() {
    let moved = build_response("307 Moved", "Location: http://h/metrics/?token=hunter2\r\n", "");
    let server = MockServer::with_responses(vec![moved]);
    let url = format!("http://ops:%6Fld@127.0.0.1:{}/metrics?token=hunter2", server.port);
    let message = assert_error(
        create_sampler(create_settings(&url, &[])).fetch_sample().await,
        true,
        "to /metrics/,",
    );
    assert!(!message.contains("hunter2") && !message.contains("ops"), "{message}");
    assert!(server.get_requests()[0].contains("Basic b3BzOm9sZA=="));
}

#[tokio::test]
async fn https_trusts_only_the_given_issuer() {
    let generate_certificate =
        || rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let (own, other) = (generate_certificate(), generate_certificate());
    let key = PrivateKeyDer::try_from(own.signing_key.serialize_der()).unwrap();
    #[expect(deprecated, reason = "ring is the provider that the agent is built with")]
    let config = ServerConfig::builder_with_provider(ring::default_provider().into());
    let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let config = Arc::new(config.with_single_cert(vec![own.cert.der().clone()], key).unwrap());
    let server = MockServer::with_handler(move |stream| {
        let mut stream = StreamOwned::new(ServerConnection::new(config.clone()).unwrap(), stream);
        while read_request(&mut stream).is_some() {
            stream.write_all(&build_ok_response(TEXT, DEPTH_7)).unwrap();
        }
    });
    let fetch_from = async |host: &str, issuer: &rcgen::Certificate| {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, issuer.pem()).unwrap();
        let ca_file = Some(file.path().to_owned());
        let url = format!("https://{host}:{}/", server.port);
        create_sampler(SourceSettings { ca_file, ..create_settings(&url, &[]) })
            .fetch_sample()
            .await
    };
    assert_eq!(fetch_from("localhost", &own.cert).await.unwrap().depth, Some(7.0));
    assert_error(fetch_from("localhost", &other.cert).await, true, "--ca-file");
    assert_error(fetch_from("127.0.0.1", &own.cert).await, true, "not valid for name");
}

#[tokio::test]
async fn a_closed_port_is_not_a_misconfiguration() {
    let bound_socket = TcpSocket::new_v4().unwrap();
    bound_socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let url = format!("http://{}/", bound_socket.local_addr().unwrap());
    assert_error(create_sampler(create_settings(&url, &[])).fetch_sample().await, false, "refused");
}
