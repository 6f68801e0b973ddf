//! Parsers for single values. Each error says what to write instead.

use std::{
    net::{IpAddr, SocketAddr},
    str::FromStr,
    time::Duration,
};

use ipnet::IpNet;

use crate::units::Rate;

const LONGEST_NAME: usize = 64;

pub fn duration(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(text)
        .map_err(|_| "write a duration with its unit, such as 250ms or 2s".to_owned())
}

pub(super) fn wait(text: &str) -> Result<Duration, String> {
    let range = Duration::from_millis(1)..=Duration::from_secs(60);
    Some(duration(text)?)
        .filter(|wait| range.contains(wait))
        .ok_or_else(|| "use a wait from 1ms to 60s".to_owned())
}

pub fn rate(text: &str) -> Result<Rate, String> {
    let rate = text.parse().ok().filter(|rate| (0.1..=10_000_000.0).contains(rate));
    rate.map(Rate)
        .ok_or_else(|| "use a number of connections a second, from 0.1 to 10000000".to_owned())
}

pub(super) fn count(text: &str) -> Result<u32, String> {
    let count = text.parse().ok().filter(|count| (1..=1_000_000).contains(count));
    count.ok_or_else(|| "use a whole number from 1 to 1000000".to_owned())
}

pub(super) fn port(text: &str) -> Result<u16, String> {
    text.parse()
        .ok()
        .filter(|&port| port != 0)
        .ok_or_else(|| "use a TCP port from 1 to 65535".to_owned())
}

pub(super) fn switch(text: &str) -> Result<bool, String> {
    text.to_lowercase().parse().map_err(|_| "use true or false".to_owned())
}

pub(super) fn address(text: &str) -> Result<IpAddr, String> {
    let address = text
        .parse::<IpAddr>()
        .map_err(|_| "use an IPv4 or IPv6 address, with no port")?
        .to_canonical();
    if address.is_unspecified() || address.is_multicast() {
        return Err(
            "use one of the host's own addresses, or leave it out to protect them all".to_owned()
        );
    }
    Ok(address)
}

pub(super) fn socket_address(text: &str) -> Result<SocketAddr, String> {
    text.parse()
        .map_err(|_| "use an IP address and a port, such as 127.0.0.1:9478 or [::]:9478".to_owned())
}

/// A bare address stands for itself alone.
pub(super) fn network(text: &str) -> Result<IpNet, String> {
    let network = text.trim().parse().or_else(|_| text.trim().parse::<IpAddr>().map(IpNet::from));
    network
        .map(|network| network.trunc())
        .map_err(|_| "use an address or a CIDR, such as 192.0.2.0/24".to_owned())
}

/// Names go into labels, paths and terminals as they are.
pub(super) fn name(text: &str) -> Result<String, String> {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    if is_plain && (1..=LONGEST_NAME).contains(&text.len()) {
        return Ok(text.to_owned());
    }
    Err(format!("a name has up to {LONGEST_NAME} letters, digits, dots, hyphens and underscores"))
}

/// A fixed waiting budget, or `None` for `auto`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MaxWait(pub Option<Duration>);

impl FromStr for MaxWait {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let fixed = (!text.eq_ignore_ascii_case("auto")).then(|| wait(text));
        fixed.transpose().map(Self).map_err(|error| format!("{error}, or auto"))
    }
}

/// An address to listen on, or none.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Listen(pub Option<SocketAddr>);

impl FromStr for Listen {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let address = (!text.eq_ignore_ascii_case("off")).then(|| socket_address(text));
        address.transpose().map(Self).map_err(|error| format!("{error}, or off"))
    }
}

/// Sources with a reserved share of the admit rate.
#[derive(Clone, Debug, PartialEq)]
pub struct Class {
    pub name: String,
    pub percent: u8,
    pub sources: Vec<IpNet>,
}

impl FromStr for Class {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parts =
            text.split_once('=').and_then(|(name, rest)| Some((name, rest.split_once(':')?)));
        let (label, (share, sources)) =
            parts.ok_or("write NAME=SHARE%:CIDR[,CIDR], such as paid=40%:192.0.2.0/24")?;
        let percent = share.trim().strip_suffix('%').and_then(|number| number.parse().ok());
        Ok(Self {
            name: name(label.trim())?,
            percent: percent
                .filter(|percent| (1..100).contains(percent))
                .ok_or("use a share from 1% to 99%")?,
            sources: sources.split(',').map(network).collect::<Result<_, _>>()?,
        })
    }
}
