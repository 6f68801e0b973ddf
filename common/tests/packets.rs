//! Compares the parser and the built reset with etherparse, on seeded random packets.

use std::net::IpAddr;

use connshed_common::{
    packet::{self, Syn},
    reset::{self, Reset},
};
use etherparse::{
    IpHeaders, IpNumber, Ipv4Header, Ipv6Extensions, Ipv6Header, Ipv6RawExtHeader, NetSlice,
    PacketBuilder, SlicedPacket, TcpHeader, TransportSlice, VlanId,
};
use fastrand::Rng;

const CASES: u64 = 5000;
/// PadN, filling an extension header of eight bytes.
const PADDING: [u8; 6] = [1, 4, 0, 0, 0, 0];

struct Packet {
    from: IpAddr,
    to: IpAddr,
    tcp: TcpHeader,
    payload: Vec<u8>,
    tags: u8,
    options: usize,
}

impl Packet {
    /// A SYN with any mix of VLAN tags, IP options or extension headers, ECN and Fast Open data.
    fn generate_syn(random: &mut Rng) -> Self {
        let is_v4 = random.bool();
        let mut generate_address = || match is_v4 {
            true => IpAddr::from([198, 18, random.u8(..), random.u8(..)]),
            false => IpAddr::from((0xfd << 120 | random.u128(..) >> 8).to_be_bytes()),
        };
        let (from, to) = (generate_address(), generate_address());
        let mut tcp =
            TcpHeader::new(random.u16(..), random.u16(..), random.u32(..), random.u16(..));
        (tcp.syn, tcp.ece, tcp.cwr, tcp.psh) = (true, random.bool(), random.bool(), random.bool());
        tcp.set_options_raw(&[2, 4, 5, 180].repeat(random.usize(..=10))).unwrap();
        let payload = (0..if random.bool() { random.usize(..1400) } else { 0 })
            .map(|_| random.u8(..))
            .collect();
        Self { from, to, tcp, payload, tags: random.u8(..=2), options: random.usize(..=2) }
    }

    fn serialize_frame(&self) -> Vec<u8> {
        let ip = match (self.from, self.to) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                let mut header =
                    Ipv4Header::new(0, 64, IpNumber::TCP, from.octets(), to.octets()).unwrap();
                header.options = [1; 4].repeat(self.options)[..].try_into().unwrap();
                IpHeaders::Ipv4(header, Default::default())
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                let build_extension = |n| {
                    (self.options >= n)
                        .then(|| Ipv6RawExtHeader::new_raw(IpNumber::TCP, &PADDING).unwrap())
                };
                let extensions = Ipv6Extensions {
                    hop_by_hop_options: build_extension(2),
                    destination_options: build_extension(1),
                    ..Default::default()
                };
                IpHeaders::Ipv6(
                    Ipv6Header {
                        source: from.octets(),
                        destination: to.octets(),
                        hop_limit: 64,
                        ..Default::default()
                    },
                    extensions,
                )
            }
            _ => unreachable!("both are of one family"),
        };
        let (ethernet, vlan) =
            (PacketBuilder::ethernet2([2; 6], [4; 6]), VlanId::try_new(7).unwrap());
        let ip = match self.tags {
            0 => ethernet.ip(ip),
            1 => ethernet.single_vlan(vlan).ip(ip),
            _ => ethernet.double_vlan(vlan, vlan).ip(ip),
        };
        let mut bytes = Vec::new();
        ip.tcp_header(self.tcp.clone()).write(&mut bytes, &self.payload).unwrap();
        bytes
    }
}

fn for_each_syn(mut test: impl FnMut(Packet, &mut Rng)) {
    for seed in 0..CASES {
        let mut random = Rng::with_seed(seed);
        test(Packet::generate_syn(&mut random), &mut random);
    }
}

/// The addresses and TCP header, as etherparse reads them.
fn parse_with_etherparse(frame: &[u8]) -> Option<(IpAddr, IpAddr, TcpHeader)> {
    let sliced = SlicedPacket::from_ethernet(frame).ok()?;
    let TransportSlice::Tcp(tcp) = sliced.transport? else { return None };
    match sliced.net? {
        NetSlice::Ipv4(ip) => Some((
            ip.header().source_addr().into(),
            ip.header().destination_addr().into(),
            tcp.to_header(),
        )),
        NetSlice::Ipv6(ip) => Some((
            ip.header().source_addr().into(),
            ip.header().destination_addr().into(),
            tcp.to_header(),
        )),
        NetSlice::Arp(_) => None,
    }
}

fn is_valid_syn(frame: &[u8]) -> bool {
    packet::parse_syn(frame).is_some_and(|syn| reset::is_valid_syn(frame, &syn))
}

#[track_caller]
fn assert_matches_etherparse(frame: &[u8], syn: &Syn) {
    let (from, to, tcp) = parse_with_etherparse(frame).expect("etherparse finds no TCP segment");
    assert!(tcp.syn && !tcp.ack && !tcp.rst && !tcp.fin);
    assert_eq!((syn.flow.remote, syn.flow.local), (from.into(), to.into()));
    assert_eq!(
        (syn.flow.remote_port, syn.flow.local_port),
        (tcp.source_port, tcp.destination_port)
    );
}

#[test]
fn every_kind_of_syn_is_found() {
    for_each_syn(|packet, _| {
        let frame = packet.serialize_frame();
        assert_matches_etherparse(
            &frame,
            &packet::parse_syn(&frame[..]).expect("the SYN was missed"),
        );
        assert!(is_valid_syn(&frame));
    });
}

#[test]
fn a_segment_of_an_established_connection_is_never_a_syn() {
    for_each_syn(|mut packet, random| {
        let tcp = &mut packet.tcp;
        (tcp.syn, tcp.ack, tcp.rst, tcp.fin) =
            (random.bool(), random.bool(), random.bool(), random.bool());
        let is_syn = tcp.syn && !tcp.ack && !tcp.rst && !tcp.fin;
        assert_eq!(packet::parse_syn(&packet.serialize_frame()[..]).is_some(), is_syn);
    });
}

#[test]
fn a_truncated_frame_passes() {
    for_each_syn(|packet, random| {
        let frame = packet.serialize_frame();
        assert_eq!(packet::parse_syn(&frame[..random.usize(..frame.len())]), None);
    });
}

#[test]
fn a_corrupted_frame_is_parsed_as_a_syn_only_if_it_is_one() {
    for_each_syn(|packet, random| {
        for _ in 0..8 {
            let mut frame = packet.serialize_frame();
            for _ in 0..random.usize(1..4) {
                let at = random.usize(..frame.len().min(100));
                frame[at] = random.u8(..);
            }
            packet::parse_syn(&frame[..]).inspect(|syn| assert_matches_etherparse(&frame, syn));
        }
    });
}

#[test]
fn the_reset_is_the_one_that_tcp_would_send() {
    for_each_syn(|packet, _| {
        let frame = packet.serialize_frame();
        let syn = packet::parse_syn(&frame[..]).unwrap();
        let reset = Reset::new(&frame[..], &syn).unwrap();
        let ip = if packet.to.is_ipv4() {
            reset.build_ipv4_header().to_vec()
        } else {
            reset.build_ipv6_header().to_vec()
        };
        let built: Vec<u8> =
            ip.into_iter().chain(reset.build_tcp_header()).flat_map(u32::to_ne_bytes).collect();

        let mut tcp = TcpHeader::new(packet.tcp.destination_port, packet.tcp.source_port, 0, 0);
        (tcp.rst, tcp.ack) = (true, true);
        tcp.acknowledgment_number =
            packet.tcp.sequence_number.wrapping_add(packet.payload.len() as u32 + 1);
        let expected = Packet {
            from: packet.to,
            to: packet.from,
            tcp,
            payload: Vec::new(),
            tags: 0,
            options: 0,
        };
        assert_eq!(built, expected.serialize_frame()[14..]);
    });
}

#[test]
fn a_bad_checksum_gets_no_reset() {
    for_each_syn(|packet, random| {
        let mut frame = packet.serialize_frame();
        let syn = packet::parse_syn(&frame[..]).unwrap();
        let covered = if packet.to.is_ipv4() { syn.ip } else { syn.tcp };
        let at = random.usize(covered..frame.len());
        frame[at] ^= 1 << random.u8(..8);
        assert!(!is_valid_syn(&frame));
    });
}

#[test]
fn a_source_that_tcp_would_ignore_gets_no_reset() {
    let sources = [
        "0.0.0.0",
        "127.0.0.1",
        "224.0.0.1",
        "255.255.255.255",
        "::",
        "::1",
        "ff02::1",
        "::ffff:198.18.0.1",
    ];
    for_each_syn(|mut packet, random| {
        let martians: Vec<IpAddr> =
            sources.iter().map(|text| text.parse().unwrap()).chain([packet.to]).collect();
        let family =
            martians.into_iter().filter(|martian| martian.is_ipv4() == packet.to.is_ipv4());
        packet.from = random.choice(family.collect::<Vec<_>>()).unwrap();
        assert!(!is_valid_syn(&packet.serialize_frame()), "{}", packet.from);
    });
}

#[test]
fn a_fragment_passes() {
    for_each_syn(|packet, random| {
        let mut frame = packet.serialize_frame();
        let ip = packet::parse_syn(&frame[..]).unwrap().ip;
        if packet.to.is_ipv4() {
            frame[ip + 6..ip + 8].copy_from_slice(&random.u16(1..0x4000).to_be_bytes());
        } else {
            frame[ip + 6] = IpNumber::IPV6_FRAGMENTATION_HEADER.0;
        }
        assert_eq!(packet::parse_syn(&frame[..]), None);
    });
}

#[test]
fn a_long_chain_of_extension_headers_passes() {
    let plain = (0..)
        .map(|seed| Packet::generate_syn(&mut Rng::with_seed(seed)))
        .find(|packet| packet.to.is_ipv6())
        .unwrap();
    let plain = Packet { tags: 0, options: 0, payload: Vec::new(), ..plain };
    for headers in 1..40 {
        let mut frame = plain.serialize_frame();
        for _ in 0..headers {
            let next = std::mem::replace(&mut frame[20], IpNumber::IPV6_DESTINATION_OPTIONS.0);
            frame.splice(54..54, [next, 0].into_iter().chain(PADDING));
        }
        let length = frame.len() as u16 - 54;
        frame[18..20].copy_from_slice(&length.to_be_bytes());
        assert_eq!(packet::parse_syn(&frame[..]).is_some(), headers <= packet::EXTENSION_HEADERS);
    }
}

#[test]
fn an_mptcp_join_is_distinguished_from_a_new_connection() {
    for_each_syn(|mut packet, random| {
        let is_join = random.bool();
        let mptcp: &[u8] =
            if is_join { &[30, 12, 0x10, 1, 0, 0, 0, 0, 0, 0, 0, 0] } else { &[30, 4, 0x01, 0x81] };
        // As Linux orders them: MSS, SACK, timestamps, padding, window scale.
        let usual = [2, 4, 5, 180, 4, 2, 8, 10, 0, 0, 0, 30, 0, 0, 0, 0, 1, 3, 3, 7];
        packet.tcp.set_options_raw(&[&usual, mptcp].concat()).unwrap();
        let frame = packet.serialize_frame();
        assert_eq!(
            packet::is_mptcp_join(&frame[..], packet::parse_syn(&frame[..]).unwrap().tcp),
            is_join
        );
    });
}
