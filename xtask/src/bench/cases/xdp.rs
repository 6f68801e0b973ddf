//! The XDP program's run time, by `BPF_PROG_TEST_RUN`. On a veth, the cost of sending would
//! dominate.

use std::net::IpAddr;

use anyhow::Result;
use connshed_lab::address::{CLIENT_MAC, INTERFACE, SERVER_MAC};
use connshed_lab::{Family, TestNetwork, quote_argument};
use etherparse::PacketBuilder;
use serde_json::Value;

use crate::bench::measurements::{Measurements, Unit};
use crate::bench::setup::{FIRST_PORT, start_idle_services};
use crate::bench::table::get_median;
use crate::bench::{Case, Row, Table};

pub const XDP: Case =
    Case::new("xdp", "XDP program time for one frame", create_rows).with_summary(summarize_results);

const CONNSHED: &str = "connshed";
const PEER: &str = "xdp-filter";
const OTHER_PORT: u16 = 443;
const XDP_DROP: u64 = 1;
const XDP_PASS: u64 = 2;

#[derive(Clone, Copy, PartialEq)]
enum Frame {
    OtherSegment,
    OtherSyn,
    ShedSyn,
}

const FRAMES: [(&str, Frame, Family); 5] = [
    ("other traffic", Frame::OtherSegment, Family::V4),
    ("SYN to another port", Frame::OtherSyn, Family::V4),
    ("shed SYN", Frame::ShedSyn, Family::V4),
    ("other traffic, IPv6", Frame::OtherSegment, Family::V6),
    ("shed SYN, IPv6", Frame::ShedSyn, Family::V6),
];

fn create_rows() -> Vec<Row> {
    let create_agent_row = |label, services| {
        Row::new(label, move |network| {
            let (agent, _listeners) = start_idle_services(
                network,
                services,
                &format!("action = \"drop\"\ninterface = [\"{INTERFACE}\"]"),
            );
            // `rate` instead of `closed`, so that each SYN passes through the fairness check and
            // the token bucket.
            agent.run_command(&format!("override rate 1 --for 1m --port {FIRST_PORT}"));
            time_frames(network)
        })
    };
    let peer = Row::new(PEER, |network| {
        // Its smallest feature set, attached directly instead of through libxdp's dispatcher.
        network.server.run_with_sysfs(&format!(
            "LIBXDP_SKIP_DISPATCHER=1 xdp-filter load --features tcp {INTERFACE}
             xdp-filter port --proto tcp {FIRST_PORT}"
        ));
        time_frames(network)
    });
    vec![create_agent_row(CONNSHED, 1), create_agent_row("connshed, 256 services", 256), peer]
}

fn summarize_results(table: &Table) -> Result<()> {
    for (name, ..) in FRAMES {
        table.print_comparison(name, CONNSHED, &[PEER]);
    }
    Ok(())
}

/// Times the XDP program that is attached to the server's interface.
fn time_frames(network: &TestNetwork) -> Measurements {
    let run_json_command = |script: &str| -> Value {
        serde_json::from_str(&network.server.run_script(script)).expect("the output is not JSON")
    };
    let link = run_json_command(&format!("ip -json link show {INTERFACE}"));
    let program = link[0]["xdp"]["prog"]["id"].as_u64();
    let program = program.expect("no XDP program is attached");

    let mut measurements = Measurements::new();
    for (name, frame, family) in FRAMES {
        let file =
            quote_argument(network.server.write_file("frame", frame.serialize_frame(family)));
        let run = format!("bpftool --json prog run id {program} data_in {file} repeat 500000");
        let time_frame = |_| {
            let result = run_json_command(&run);
            assert_eq!(result["retval"], frame.get_expected_verdict(), "wrong verdict on {name}");
            result["duration"].as_f64().expect("bpftool printed no duration")
        };
        measurements = measurements.add_value(
            name,
            Unit::Nanoseconds,
            get_median((0..5).map(time_frame).collect()),
        );
    }
    measurements
}

impl Frame {
    fn get_expected_verdict(self) -> u64 {
        match self {
            Self::OtherSegment | Self::OtherSyn => XDP_PASS,
            Self::ShedSyn => XDP_DROP,
        }
    }

    /// Returns the frame as the client would send it to the server.
    fn serialize_frame(self, family: Family) -> Vec<u8> {
        let ethernet = PacketBuilder::ethernet2(parse_mac(CLIENT_MAC), parse_mac(SERVER_MAC));
        let ip = match (family.get_client_address(), family.get_server_address(0)) {
            (IpAddr::V4(from), IpAddr::V4(to)) => ethernet.ipv4(from.octets(), to.octets(), 64),
            (IpAddr::V6(from), IpAddr::V6(to)) => ethernet.ipv6(from.octets(), to.octets(), 64),
            _ => unreachable!("both addresses have the same family"),
        };
        let create_segment = |port| ip.tcp(40000, port, 1, u16::MAX);
        let segment = match self {
            Self::OtherSegment => create_segment(OTHER_PORT).ack(1),
            Self::OtherSyn => create_segment(OTHER_PORT).syn(),
            Self::ShedSyn => create_segment(FIRST_PORT).syn(),
        };
        let mut bytes = Vec::new();
        segment.write(&mut bytes, &[]).expect("the headers are valid");
        bytes
    }
}

fn parse_mac(text: &str) -> [u8; 6] {
    let octets = text.split(':').flat_map(|octet| u8::from_str_radix(octet, 16));
    octets.collect::<Vec<_>>().try_into().expect("a MAC address has six octets")
}
