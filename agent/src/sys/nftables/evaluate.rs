//! Evaluates NAT rules for a TCP SYN of which only the destination, a local address, is known.
//!
//! A condition on anything else, such as the source or the interface, is true for some clients and
//! false for others, so both branches are followed.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
    ops::{ControlFlow, RangeInclusive},
};

use netlink_packet_core::{DefaultNla, NLA_HEADER_SIZE};
use netlink_packet_netfilter::nftables::{
    Bitwise, Cmp, DataAttribute, Expressions, Immediate, Lookup, Meta, MetaKey, Operator, Payload,
    Register, Verdict, VerdictAttribute,
};

use super::{Family, NatTable, SetElement, find_attribute, read_bytes, read_u32, xtables};

/// `NFT_JUMP_STACK_SIZE`, doubled because `goto` does not count towards it.
const MAX_CHAIN_DEPTH: usize = 32;
const REGISTER_BYTES: usize = 16;

// Attribute types and values from `linux/netfilter/nf_tables.h`.
const NFTA_NAT_TYPE: u16 = 1;
const NFTA_NAT_REG_ADDR_MIN: u16 = 3;
const NFTA_NAT_REG_PROTO_MIN: u16 = 5;
const NFTA_NAT_REG_PROTO_MAX: u16 = 6;
const NFTA_RANGE_SREG: u16 = 1;
const NFTA_RANGE_OP: u16 = 2;
const NFTA_RANGE_FROM_DATA: u16 = 3;
const NFTA_RANGE_TO_DATA: u16 = 4;
const NFTA_FIB_DREG: u16 = 1;
const NFTA_FIB_RESULT: u16 = 2;
const NFTA_FIB_FLAGS: u16 = 3;
const NFT_FIB_RESULT_ADDRTYPE: u32 = 3;
const NFTA_FIB_F_DADDR: u32 = 2;

/// The effect of one expression on its rule.
pub enum Step<'a> {
    Match,
    /// The rule applies to some clients.
    PartialMatch,
    Mismatch,
    Dnat(SocketAddr),
    /// Ends the evaluation without DNAT. That includes `redirect`, with which a service mesh passes
    /// connections through its proxy and on to the service.
    Stop,
    Return,
    Jump(&'a str),
    Goto(&'a str),
}

impl Step<'_> {
    pub fn from_condition(is_true: bool) -> Self {
        if is_true { Self::Match } else { Self::Mismatch }
    }
}

/// Returns every address to which `tables` can translate a connection to `destination`.
pub fn list_dnat_targets(tables: &[NatTable], destination: SocketAddr) -> BTreeSet<SocketAddr> {
    let family = if destination.is_ipv4() { Family::IPv4 } else { Family::IPv6 };
    let mut targets = BTreeSet::new();
    for table in tables.iter().filter(|table| [Family::Inet, family].contains(&table.family)) {
        let mut evaluator = Evaluator {
            table,
            destination,
            registers: [None; _],
            visited_chains: BTreeSet::new(),
            targets: &mut targets,
        };
        for chain in &table.prerouting_chains {
            let _ = evaluator.evaluate_chain(chain, 0);
        }
    }
    targets
}

/// Returns `destination` after DNAT. The kernel keeps a port that is within `ports`.
pub fn translate_destination(
    destination: SocketAddr,
    address: Option<IpAddr>,
    ports: Option<RangeInclusive<u16>>,
) -> SocketAddr {
    let ports = ports.filter(|ports| !ports.contains(&destination.port()));
    SocketAddr::new(
        address.unwrap_or(destination.ip()),
        ports.map_or(destination.port(), |ports| *ports.start()),
    )
}

/// Parses the start of `bytes` as an address in the family of `destination`.
pub fn parse_address(bytes: &[u8], destination: SocketAddr) -> Option<IpAddr> {
    match destination {
        SocketAddr::V4(_) => bytes.first_chunk::<4>().map(|&octets| octets.into()),
        SocketAddr::V6(_) => bytes.first_chunk::<16>().map(|&octets| octets.into()),
    }
}

struct Evaluator<'a> {
    table: &'a NatTable,
    destination: SocketAddr,
    /// The verdict register and four data registers. An unknown byte is `None`.
    registers: [Option<u8>; 5 * REGISTER_BYTES],
    visited_chains: BTreeSet<&'a str>,
    targets: &'a mut BTreeSet<SocketAddr>,
}

impl<'a> Evaluator<'a> {
    /// Returns `Break` if no client's packet returns from the chain.
    fn evaluate_chain(&mut self, name: &'a str, depth: usize) -> ControlFlow<()> {
        if depth > MAX_CHAIN_DEPTH || !self.visited_chains.insert(name) {
            return ControlFlow::Continue(());
        }
        for rule in self.table.chains.get(name).into_iter().flatten() {
            let mut matches_all = true;
            for expression in rule {
                // `None` continues with the next rule, and `Some` leaves the chain.
                let exit = match self.evaluate_expression(expression).unwrap_or(Step::Mismatch) {
                    Step::Match => continue,
                    Step::PartialMatch => {
                        matches_all = false;
                        continue;
                    }
                    Step::Mismatch => None,
                    Step::Dnat(target) => {
                        self.targets.insert(target);
                        Some(ControlFlow::Break(()))
                    }
                    Step::Stop => Some(ControlFlow::Break(())),
                    Step::Return => Some(ControlFlow::Continue(())),
                    Step::Jump(chain) => {
                        Some(self.evaluate_chain(chain, depth + 1)).filter(ControlFlow::is_break)
                    }
                    Step::Goto(chain) => Some(self.evaluate_chain(chain, depth + 1)),
                };
                match exit {
                    Some(flow) if matches_all => return flow,
                    _ => break,
                }
            }
        }
        ControlFlow::Continue(())
    }

    /// Returns `None` for an expression that cannot be evaluated.
    fn evaluate_expression(&mut self, expression: &'a Expressions) -> Option<Step<'a>> {
        match expression {
            Expressions::Payload(attributes) => self.load_payload(attributes),
            Expressions::Meta(attributes) => self.load_meta(attributes),
            Expressions::Immediate(attributes) => self.store_data(
                *find_attribute!(attributes, Immediate::DestinationRegister)?,
                find_attribute!(attributes, Immediate::Data)?,
            ),
            Expressions::Bitwise(attributes) => self.apply_mask(attributes),
            Expressions::Cmp(attributes) => self.compare_register(attributes),
            Expressions::Lookup(attributes) => self.look_up_set(attributes),
            Expressions::Other { expression_type, attributes } => match expression_type.as_str() {
                "nat" => self.evaluate_nat(attributes),
                "range" => self.compare_range(attributes),
                "fib" => self.load_fib(attributes),
                "match" => xtables::evaluate_match(attributes, self.destination),
                "target" => xtables::evaluate_target(attributes, self.destination),
                "redir" | "reject" => Some(Step::Stop),
                "counter" | "log" | "objref" | "last" | "dynset" => Some(Step::Match),
                // These load a value that depends on the client, or match only some packets.
                _ => {
                    self.registers.fill(None);
                    Some(Step::PartialMatch)
                }
            },
            _ => None,
        }
    }

    fn load_payload(&mut self, attributes: &[Payload]) -> Option<Step<'a>> {
        let Some(&register) = find_attribute!(attributes, Payload::DestinationRegister) else {
            return Some(Step::Match);
        };
        // The known fields of the header, by offset.
        let protocol = vec![libc::IPPROTO_TCP as u8];
        let fields =
            match (*find_attribute!(attributes, Payload::Base)? as i32, self.destination.ip()) {
                (libc::NFT_PAYLOAD_NETWORK_HEADER, IpAddr::V4(ip)) => {
                    vec![(9, protocol), (16, ip.octets().into())]
                }
                (libc::NFT_PAYLOAD_NETWORK_HEADER, IpAddr::V6(ip)) => {
                    vec![(6, protocol), (24, ip.octets().into())]
                }
                (libc::NFT_PAYLOAD_TRANSPORT_HEADER, _) => {
                    vec![(2, self.destination.port().to_be_bytes().into())]
                }
                _ => Vec::new(),
            };
        let read_byte = |offset: usize| {
            fields.iter().find_map(|(start, bytes)| bytes.get(offset.checked_sub(*start)?).copied())
        };
        let offset = *find_attribute!(attributes, Payload::Offset)? as usize;
        let length = *find_attribute!(attributes, Payload::Len)? as usize;
        self.store_bytes(register, (offset..offset + length).map(read_byte))
    }

    fn load_meta(&mut self, attributes: &[Meta]) -> Option<Step<'a>> {
        let Some(&register) = find_attribute!(attributes, Meta::DestinationRegister) else {
            return Some(Step::Match);
        };
        let value = match find_attribute!(attributes, Meta::Key)? {
            MetaKey::L4Proto => libc::IPPROTO_TCP,
            MetaKey::Nfproto if self.destination.is_ipv4() => libc::NFPROTO_IPV4,
            MetaKey::Nfproto => libc::NFPROTO_IPV6,
            _ => return self.store_unknown(register),
        };
        self.store_bytes(register, [Some(value as u8)])
    }

    fn load_fib(&mut self, attributes: &[DefaultNla]) -> Option<Step<'a>> {
        let register = read_u32(attributes, NFTA_FIB_DREG)?.into();
        if read_u32(attributes, NFTA_FIB_RESULT)? == NFT_FIB_RESULT_ADDRTYPE
            && read_u32(attributes, NFTA_FIB_FLAGS)? & NFTA_FIB_F_DADDR != 0
        {
            return self.store_bytes(register, u32::from(libc::RTN_LOCAL).to_ne_bytes().map(Some));
        }
        self.store_unknown(register)
    }

    fn apply_mask(&mut self, attributes: &[Bitwise]) -> Option<Step<'a>> {
        let register = *find_attribute!(attributes, Bitwise::DestinationRegister)?;
        let (Some(DataAttribute::Value(mask)), Some(DataAttribute::Value(xor))) =
            (find_attribute!(attributes, Bitwise::Mask), find_attribute!(attributes, Bitwise::Xor))
        else {
            return self.store_unknown(register);
        };
        let source = self.get_register(*find_attribute!(attributes, Bitwise::SourceRegister)?)?;
        let bytes = source.iter().zip(mask).zip(xor);
        let result: Vec<_> = bytes.map(|((byte, mask), xor)| Some((*byte)? & mask ^ xor)).collect();
        self.store_bytes(register, result)
    }

    fn compare_register(&self, attributes: &[Cmp]) -> Option<Step<'a>> {
        let DataAttribute::Value(operand) = find_attribute!(attributes, Cmp::Data)? else {
            return None;
        };
        let register = *find_attribute!(attributes, Cmp::SourceRegister)?;
        let Some(value) = self.read_known_bytes(register, operand.len()) else {
            return Some(Step::PartialMatch);
        };
        Some(Step::from_condition(match find_attribute!(attributes, Cmp::Op)? {
            Operator::Equal => value == *operand,
            Operator::NotEqual => value != *operand,
            Operator::LessThan => value < *operand,
            Operator::LessThanEqual => value <= *operand,
            Operator::GreaterThan => value > *operand,
            Operator::GreatherThanEqual => value >= *operand,
            _ => return None,
        }))
    }

    fn compare_range(&self, attributes: &[DefaultNla]) -> Option<Step<'a>> {
        let read_bound = |kind| {
            let nested = read_bytes(attributes, kind)?;
            let length = u16::from_ne_bytes(*nested.first_chunk()?);
            nested.get(NLA_HEADER_SIZE..length.into()).map(<[u8]>::to_vec)
        };
        let range = read_bound(NFTA_RANGE_FROM_DATA)?..=read_bound(NFTA_RANGE_TO_DATA)?;
        let is_inverted = read_u32(attributes, NFTA_RANGE_OP)? == libc::NFT_RANGE_NEQ as u32;
        let register = read_u32(attributes, NFTA_RANGE_SREG)?.into();
        Some(match self.read_known_bytes(register, range.start().len()) {
            Some(value) => Step::from_condition(range.contains(&value) != is_inverted),
            None => Step::PartialMatch,
        })
    }

    fn look_up_set(&mut self, attributes: &[Lookup]) -> Option<Step<'a>> {
        let elements = self.table.sets.get(find_attribute!(attributes, Lookup::Set)?)?;
        let register = *find_attribute!(attributes, Lookup::SourceRegister)?;
        let key_length = elements.first().map_or(0, |element| element.key.len());
        let key = self.get_register(register)?.get(..key_length)?;
        let element = find_element(elements, key);
        if let Some(&register) = find_attribute!(attributes, Lookup::DestinationRegister) {
            return self.store_data(register, element?.data.as_ref()?);
        }
        let flags = find_attribute!(attributes, Lookup::Flags).map_or(0, |&flags| flags as i32);
        Some(match element {
            Some(_) if key.contains(&None) => Step::PartialMatch,
            _ => Step::from_condition(element.is_some() == (flags & libc::NFT_LOOKUP_F_INV == 0)),
        })
    }

    fn evaluate_nat(&self, attributes: &[DefaultNla]) -> Option<Step<'a>> {
        if read_u32(attributes, NFTA_NAT_TYPE)? != libc::NFT_NAT_DNAT as u32 {
            return Some(Step::Stop);
        }
        let read_operand =
            |kind, length| self.read_known_bytes(read_u32(attributes, kind)?.into(), length);
        let read_port = |kind| Some(u16::from_be_bytes(*read_operand(kind, 2)?.first_chunk()?));
        let address =
            read_operand(NFTA_NAT_REG_ADDR_MIN, if self.destination.is_ipv4() { 4 } else { 16 })
                .and_then(|bytes| parse_address(&bytes, self.destination));
        let ports = read_port(NFTA_NAT_REG_PROTO_MIN)
            .map(|min| min..=read_port(NFTA_NAT_REG_PROTO_MAX).unwrap_or(min));
        Some(Step::Dnat(translate_destination(self.destination, address, ports)))
    }

    fn store_data(&mut self, register: Register, data: &'a DataAttribute) -> Option<Step<'a>> {
        match data {
            DataAttribute::Value(bytes) => {
                self.store_bytes(register, bytes.iter().copied().map(Some))
            }
            DataAttribute::Verdict(verdict) => {
                let chain = find_attribute!(verdict, VerdictAttribute::Chain);
                Some(match find_attribute!(verdict, VerdictAttribute::Code)? {
                    Verdict::Continue | Verdict::Break => Step::Mismatch,
                    Verdict::Jump => Step::Jump(chain?),
                    Verdict::Goto => Step::Goto(chain?),
                    Verdict::Return => Step::Return,
                    _ => Step::Stop,
                })
            }
            _ => None,
        }
    }

    fn store_unknown(&mut self, register: Register) -> Option<Step<'a>> {
        self.registers
            .get_mut(get_offset(register)..)?
            .iter_mut()
            .take(REGISTER_BYTES)
            .for_each(|byte| *byte = None);
        Some(Step::Match)
    }

    /// As in the kernel, the value is padded with zeros to a multiple of four bytes.
    fn store_bytes(
        &mut self,
        register: Register,
        bytes: impl IntoIterator<Item = Option<u8>>,
    ) -> Option<Step<'a>> {
        let mut bytes = Vec::from_iter(bytes);
        bytes.resize(bytes.len().next_multiple_of(4), Some(0));
        self.registers
            .get_mut(get_offset(register)..)?
            .get_mut(..bytes.len())?
            .copy_from_slice(&bytes);
        Some(Step::Match)
    }

    /// Returns the bytes from the start of `register` on. A value can span several registers.
    fn get_register(&self, register: Register) -> Option<&[Option<u8>]> {
        self.registers.get(get_offset(register)..)
    }

    fn read_known_bytes(&self, register: Register, length: usize) -> Option<Vec<u8>> {
        self.get_register(register)?.get(..length)?.iter().copied().collect()
    }
}

/// The 32-bit registers alias the four 128-bit data registers.
fn get_offset(register: Register) -> usize {
    let number = u32::from(register) as usize;
    match number.checked_sub(libc::NFT_REG32_00 as usize) {
        Some(index) => REGISTER_BYTES + 4 * index,
        None => REGISTER_BYTES * number,
    }
}

/// Returns an element that matches `key` for some value of its unknown bytes.
fn find_element<'a>(elements: &'a [SetElement], key: &[Option<u8>]) -> Option<&'a SetElement> {
    let collect_known = |bytes: &[Option<u8>]| bytes.iter().copied().collect::<Option<Vec<_>>>();
    if elements.iter().any(|element| element.is_interval_end) {
        let Some(key) = collect_known(key) else {
            return elements.iter().find(|element| !element.is_interval_end);
        };
        let preceding = elements.iter().filter(|element| element.key <= key);
        let nearest = preceding.max_by_key(|element| (&element.key, !element.is_interval_end));
        return nearest.filter(|element| !element.is_interval_end);
    }
    // The fields of a concatenation are aligned to four bytes.
    elements.iter().find(|element| {
        let upper_bound = element.key_end.as_ref().unwrap_or(&element.key);
        let bounds = element.key.chunks(4).zip(upper_bound.chunks(4));
        key.chunks(4).zip(bounds).all(|(field, (min, max))| {
            field.contains(&None)
                || field.iter().flatten().ge(min) && field.iter().flatten().le(max)
        })
    })
}
