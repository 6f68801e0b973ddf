//! Unusual packets, sent to the loaded XDP program with `BPF_PROG_TEST_RUN` and through real
//! sockets.

use std::{net::IpAddr, time::Instant};

use aya::programs::{TestRun, TestRunOptions, Xdp, loaded_programs};
use aya_obj::programs::XdpAttachType;
use etherparse::{PacketBuilder, SlicedPacket, TcpHeader, TransportSlice, VlanId};

use crate::support::*;

const XDP_DROP: u32 = 1;
const XDP_PASS: u32 = 2;
const XDP_TX: u32 = 3;

#[derive(Clone)]
struct Frame {
    mac: [u8; 6],
    tagged: bool,
    from: IpAddr,
    to: IpAddr,
    tcp: TcpHeader,
    payload: Vec<u8>,
}

impl Frame {
    fn new_syn(family: Family) -> Self {
        let mut tcp = TcpHeader::new(40_000, 8080, 1000, 1000);
        tcp.syn = true;
        Self {
            mac: [2, 0, 0, 0, 0, 1],
            tagged: false,
            from: family.get_client_address(),
            to: family.get_server_address(0),
            tcp,
            payload: Vec::new(),
        }
    }

    fn serialize_with(mut self, change: impl FnOnce(&mut Self)) -> Vec<u8> {
        change(&mut self);
        let ethernet = PacketBuilder::ethernet2([2, 0, 0, 0, 0, 2], self.mac);
        let vlan = VlanId::try_new(7).unwrap();
        let ip = match (self.from, self.to, self.tagged) {
            (IpAddr::V4(from), IpAddr::V4(to), false) => {
                ethernet.ipv4(from.octets(), to.octets(), 64)
            }
            (IpAddr::V4(from), IpAddr::V4(to), true) => {
                ethernet.single_vlan(vlan).ipv4(from.octets(), to.octets(), 64)
            }
            (IpAddr::V6(from), IpAddr::V6(to), false) => {
                ethernet.ipv6(from.octets(), to.octets(), 64)
            }
            (IpAddr::V6(from), IpAddr::V6(to), true) => {
                ethernet.double_vlan(vlan, vlan).ipv6(from.octets(), to.octets(), 64)
            }
            _ => unreachable!("both addresses have the same family"),
        };
        let mut bytes = Vec::new();
        ip.tcp_header(self.tcp).write(&mut bytes, &self.payload).unwrap();
        bytes
    }
}

fn get_attached_program(network: &TestNetwork) -> Xdp {
    let link: serde_json::Value =
        serde_json::from_str(&network.server.run_script("ip -json link show eth0")).unwrap();
    let info =
        loaded_programs().flatten().find(|info| link[0]["xdp"]["prog"]["id"] == info.id()).unwrap();
    Xdp::from_program_info(info, "connshed".into(), XdpAttachType::Interface).unwrap()
}

fn run_program(program: &Xdp, frame: &[u8]) -> (u32, Vec<u8>) {
    let mut out = vec![0; frame.len()];
    let result = program
        .test_run(TestRunOptions {
            data_in: Some(frame),
            data_out: Some(&mut out),
            ..TestRunOptions::new()
        })
        .unwrap();
    out.truncate(result.data_size_out as usize);
    (result.return_value, out)
}

#[test]
fn xdp_resets_what_tcp_would_and_passes_the_rest_untouched() {
    let network = TestNetwork::new();
    let service = create_blocking_config().start_service(&network.server);
    let agent = Agent::protect_service(&service, &Hook::Xdp.format_flags(Action::Refuse));
    agent.run_command("override closed");
    let program = get_attached_program(&network);
    for family in Family::ALL {
        let create_syn = || Frame::new_syn(family);
        let refused = [
            ("plain", create_syn().serialize_with(|_| {}), 1001),
            ("VLAN", create_syn().serialize_with(|frame| frame.tagged = true), 1001),
            (
                "ECN",
                create_syn().serialize_with(|frame| (frame.tcp.ece, frame.tcp.cwr) = (true, true)),
                1001,
            ),
            ("Fast Open", create_syn().serialize_with(|frame| frame.payload = vec![7; 999]), 2000),
        ];
        for (name, frame, acknowledged) in refused {
            let (verdict, reply) = run_program(&program, &frame);
            let Some(TransportSlice::Tcp(tcp)) =
                SlicedPacket::from_ethernet(&reply).unwrap().transport
            else {
                panic!("{name}")
            };
            assert_eq!(
                (verdict, tcp.rst(), tcp.acknowledgment_number(), tcp.payload().len()),
                (XDP_TX, true, acknowledged, 0),
                "{name}"
            );
            assert_eq!(reply[..6], frame[6..12], "{name}");
        }

        let plain = create_syn().serialize_with(|_| {});
        let flip_bits = |at: usize, bits: u8| {
            plain
                .iter()
                .enumerate()
                .map(|(index, byte)| if index == at { byte ^ bits } else { *byte })
                .collect()
        };
        let group: IpAddr =
            if family == Family::V4 { "224.0.0.1" } else { "ff02::1" }.parse().unwrap();
        let passed = [
            (
                "established",
                create_syn().serialize_with(|frame| (frame.tcp.syn, frame.tcp.ack) = (false, true)),
            ),
            ("SYN-ACK", create_syn().serialize_with(|frame| frame.tcp.ack = true)),
            (
                "forwarded",
                create_syn().serialize_with(|frame| frame.to = family.get_source_address(9)),
            ),
            ("to a group", create_syn().serialize_with(|frame| frame.to = group)),
            ("from a group", create_syn().serialize_with(|frame| frame.from = group)),
            ("broadcast", create_syn().serialize_with(|frame| frame.mac = [0xff; 6])),
            ("another host's", create_syn().serialize_with(|frame| frame.mac = [2, 9, 9, 9, 9, 9])),
            (
                "MP_JOIN",
                create_syn().serialize_with(|frame| {
                    frame.tcp.set_options_raw(&[30, 12, 0x10, 1, 0, 0, 0, 0, 0, 0, 0, 0]).unwrap()
                }),
            ),
            ("bad checksum", flip_bits(plain.len() - 3, 1)),
            ("fragment", flip_bits(20, if family == Family::V4 { 0x20 } else { 6 ^ 44 })),
            ("truncated", plain[..plain.len() - 1].to_vec()),
        ];
        for (name, frame) in passed {
            assert_eq!(run_program(&program, &frame), (XDP_PASS, frame), "{name} {family:?}");
        }
    }
    assert_eq!(agent.get_status().get_counters().offered, 8);
}

#[test]
fn a_million_sources_use_no_extra_memory_and_are_held_to_max_rate() {
    const RATE: f64 = 1000.0;
    let network = TestNetwork::new();
    let service = create_blocking_config().start_service(&network.server);
    let hook = Hook::Xdp.format_flags(Action::Drop);
    let agent = Agent::protect_service(&service, &format!("--max-rate {RATE} {hook}"));
    let program = get_attached_program(&network);
    let read_memlock = || -> u64 {
        let text = agent.read_fdinfo().concat();
        let values = text.lines().filter_map(|line| line.strip_prefix("memlock:"));
        values.map(|bytes| bytes.trim().parse::<u64>().unwrap()).sum()
    };
    let (before, start, mut frame) =
        (read_memlock(), Instant::now(), Frame::new_syn(Family::V4).serialize_with(|_| {}));
    let mut admitted = 0.0;
    for source in 0..1_000_000_u32 {
        frame[26..30].copy_from_slice(&(10 << 24 | source).to_be_bytes());
        admitted += f64::from(run_program(&program, &frame).0 != XDP_DROP);
    }
    let expected_count = RATE * start.elapsed().as_secs_f64();
    assert!(
        (0.8 * expected_count..expected_count + 0.2 * RATE).contains(&admitted),
        "{admitted} of {expected_count}"
    );
    assert_eq!(agent.get_status().get_counters().offered, 1_000_000);
    assert_eq!(read_memlock(), before);
}

#[test]
fn ecn_and_fast_open_connections_are_shed_and_admitted_like_any_other() {
    for hook in Hook::ALL {
        let network = TestNetwork::new();
        for host in [&network.server, &network.client] {
            host.set_sysctl("net.ipv4.tcp_ecn", 1);
            // Enables Fast Open without a cookie on every listener.
            host.set_sysctl("net.ipv4.tcp_fastopen", 0x607);
        }
        let service = create_blocking_config().start_service(&network.server);
        let agent = Agent::protect_service(
            &service,
            &hook.format_flags(*hook.get_supported_actions().get(1).unwrap_or(&Action::Drop)),
        );
        let run_curl = || {
            network.client.try_run_script(&format!(
                "curl --silent --tcp-fastopen --noproxy '*' --max-time 0.4 http://{}/",
                service.get_address()
            ))
        };
        assert!(run_curl().is_success(), "{hook}");
        assert_contains(
            &network.server.run_script("nstat -as TcpExtTCPFastOpenPassive"),
            "FastOpenPassive",
        );
        agent.run_command("override closed");
        let timed_out = run_curl().code == Some(28);
        assert_eq!(
            (timed_out, agent.get_status().get_counters().count_shed()),
            (hook == Hook::SocketFilter, 1),
            "{hook}"
        );
    }
}
