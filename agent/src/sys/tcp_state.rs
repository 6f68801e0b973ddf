//! The TCP settings and counters of a namespace that the sk_lookup program needs and cannot read.

use std::{fs::File, io, os::unix::fs::FileExt, time::Duration};

use connshed_common::policy::flag;

use super::Namespace;
use crate::units::Timestamp;

/// A cookie that was sent may be answered for this long.
const COOKIE_LIFETIME: Duration = Duration::from_secs(3);

/// The files stay bound to the namespace that they were opened in.
#[derive(Debug)]
pub struct TcpState {
    netstat: File,
    syncookies: Option<File>,
    rfc1337: File,
    cookies_sent: Option<u64>,
    cookies_until: Timestamp,
}

impl TcpState {
    pub fn open(namespace: &Namespace) -> io::Result<Self> {
        namespace.run_inside(|| {
            Ok(Self {
                netstat: File::open("/proc/thread-self/net/netstat")?,
                // Absent without CONFIG_SYN_COOKIES.
                syncookies: File::open("/proc/sys/net/ipv4/tcp_syncookies").ok(),
                rfc1337: File::open("/proc/sys/net/ipv4/tcp_rfc1337")?,
                cookies_sent: None,
                cookies_until: Timestamp::ZERO,
            })
        })
    }

    /// Returns the policy flags. If the counter is unreadable it reports cookies, which sheds less.
    pub fn read_flags(&mut self, now: Timestamp) -> u32 {
        let sent =
            read_text(&self.netstat).and_then(|text| parse_tcp_counter(&text, "SyncookiesSent"));
        let is_forced =
            self.syncookies.as_ref().and_then(read_text).is_some_and(|text| text.trim() == "2");
        if is_forced
            || sent.is_none()
            || self.cookies_sent.is_some_and(|before| Some(before) != sent)
        {
            self.cookies_until = now + COOKIE_LIFETIME;
        }
        self.cookies_sent = sent;
        let ignores_resets = read_text(&self.rfc1337).is_some_and(|text| text.trim() != "0");
        u32::from(now < self.cookies_until) * flag::SYN_COOKIES
            + u32::from(ignores_resets) * flag::RFC_1337
    }
}

fn read_text(file: &File) -> Option<String> {
    let mut bytes = vec![0; 8 << 10];
    let length = file.read_at(&mut bytes, 0).ok()?;
    bytes.truncate(length);
    String::from_utf8(bytes).ok()
}

/// `/proc/net/netstat` begins with a line of TCP's names and a line of their values.
fn parse_tcp_counter(netstat: &str, name: &str) -> Option<u64> {
    let mut lines = netstat.lines().map(str::split_whitespace);
    lines.next()?.zip(lines.next()?).find(|(key, _)| *key == name)?.1.parse().ok()
}
