//! Tests against a mock of PgBouncer's admin console.

use std::{
    io::{self, Read, Write},
    net::TcpStream,
    time::Duration,
};

use crate::signal::{sampler::Sampler, test_support::*};

const COLUMNS: [&str; 5] = ["database", "user", "cl_waiting", "maxwait", "maxwait_us"];
const POOLS: [[&str; 5]; 4] = [
    ["pgbouncer", "pgbouncer", "100", "100", "0"],
    ["shop", "web", "5", "1", "250000"],
    ["shop", "jobs", "2", "0", "900000"],
    ["wiki", "web", "1", "3", "0"],
];

fn encode_message(tag: u8, body: &[u8]) -> Vec<u8> {
    [&[tag][..], &(body.len() as u32 + 4).to_be_bytes(), body].concat()
}

fn encode_table(rows: &[[&str; 5]]) -> Vec<u8> {
    let with_count = |fields: [Vec<u8>; 5]| [vec![0, 5], fields.concat()].concat();
    let column = |name: &str| [name.as_bytes(), &[0; 19]].concat();
    let field = |text: &str| [&(text.len() as u32).to_be_bytes(), text.as_bytes()].concat();
    let mut response = encode_message(b'T', &with_count(COLUMNS.map(column)));
    for row in rows {
        response.extend(encode_message(b'D', &with_count(row.map(field))));
    }
    [response, encode_message(b'C', b"SHOW\0"), encode_message(b'Z', b"I")].concat()
}

/// Returns the body of the next message. Only the startup message has no tag.
fn read_message(stream: &mut TcpStream, has_tag: bool) -> io::Result<Vec<u8>> {
    stream.read_exact(&mut vec![0; has_tag.into()])?;
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let mut body = vec![0; u32::from_be_bytes(length) as usize - 4];
    stream.read_exact(&mut body).map(|()| body)
}

/// Accepts the password `secret`, and answers `SHOW POOLS` with `response`.
fn start_console(response: Vec<u8>) -> MockServer {
    let session = move |stream: &mut TcpStream| -> io::Result<()> {
        read_message(stream, false)?;
        stream.write_all(&encode_message(b'R', &[0, 0, 0, 3]))?;
        let password = read_message(stream, true)?;
        if password != b"secret\0" {
            let refusal = [b"SFATAL\0C08P01\0Mwrong password ", &password[..], b"\0"].concat();
            return stream.write_all(&encode_message(b'E', &refusal));
        }
        stream.write_all(&[encode_message(b'R', &[0; 4]), encode_message(b'Z', b"I")].concat())?;
        while read_message(stream, true)? == b"SHOW POOLS\0" {
            stream.write_all(&response)?;
        }
        Ok(())
    };
    MockServer::with_handler(move |mut stream| drop(session(&mut stream)))
}

fn create_console_sampler(server: &MockServer, login: &str, database: &str) -> Sampler {
    create_sampler(create_settings(
        &format!("postgres://{login}@127.0.0.1:{}/{database}", server.port),
        &[],
    ))
}

#[tokio::test]
async fn waiting_clients_are_summed_and_the_longest_wait_is_taken() {
    for (rows, database, depth, millis) in [
        (&POOLS[..], "", 8.0, 3000),
        (&POOLS[..], "shop", 7.0, 1250),
        (&POOLS[..1], "shop", 0.0, 0),
    ] {
        let server = start_console(encode_table(rows));
        let mut sampler = create_console_sampler(&server, "ops:secret", database);
        for _ in 0..2 {
            let sample = sampler.fetch_sample().await.unwrap();
            assert_eq!(sample.depth, Some(depth));
            assert_eq!(sample.wait, Some(Duration::from_millis(millis)));
        }
        assert_eq!(server.count_connections(), 1);
    }
}

#[tokio::test]
async fn a_wrong_login_or_database_is_a_misconfiguration() {
    let server = start_console(encode_table(&POOLS));
    let refused = create_console_sampler(&server, "ops:hunter2", "").fetch_sample().await;
    assert!(!assert_error(refused, true, "stats_users").contains("hunter2"));
    assert_error(
        create_console_sampler(&server, "ops", "").fetch_sample().await,
        true,
        "password missing",
    );
    let misspelt = create_console_sampler(&server, "ops:secret", "shpo").fetch_sample().await;
    assert_error(misspelt, true, "only for shop, wiki");
}

#[tokio::test]
async fn an_oversized_or_malformed_response_is_rejected() {
    let oversized = start_console(encode_message(b'D', &vec![0; 4 << 20]));
    assert_error(
        create_console_sampler(&oversized, "ops:secret", "").fetch_sample().await,
        false,
        "exceeds 1 MiB",
    );
    let malformed = start_console(encode_table(&[["shop", "web", "many", "0", "0"]]));
    assert_error(
        create_console_sampler(&malformed, "ops:secret", "").fetch_sample().await,
        true,
        "is not PgBouncer's",
    );
}

#[tokio::test]
async fn clients_queued_at_login_have_an_unknown_wait() {
    let rows = [["shop", "web", "420", "0", "0"], ["wiki", "web", "0", "0", "0"], POOLS[2]];
    for (rows, database, depth, wait) in [
        (&rows[..1], "", 420.0, None),
        (&rows[..], "", 422.0, None),
        (&rows[..], "wiki", 0.0, Some(Duration::ZERO)),
    ] {
        let server = start_console(encode_table(rows));
        let sample =
            create_console_sampler(&server, "ops:secret", database).fetch_sample().await.unwrap();
        assert_eq!((sample.depth, sample.wait), (Some(depth), wait));
    }
}
