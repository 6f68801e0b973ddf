//! Reads the nftables rules that translate the destination of inbound connections. That includes
//! the rules of `iptables-nft`, but not those of `iptables-legacy`.

mod evaluate;
mod xtables;

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
};

use netlink_packet_core::{DefaultNla, Nla};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily as Family,
    nftables::{
        ChainAttribute, ChainMessage, DataAttribute, ExpressionAttribute, Expressions,
        GenAttribute, GenMessage, Hook, HookNumber, InetHookNumber, ListAttribute, Lookup,
        NfTablesMessage, RuleAttribute, RuleMessage, SetElementAttribute, SetElementFlags,
        SetElementList, SetElementMessage, TableAttribute, TableFlags, TableMessage,
    },
};

pub use self::evaluate::list_dnat_targets;
use super::{Namespace, netlink::Netlink};

const NFTA_DATA_VALUE: u16 = 1;

/// Returns the field of the first attribute of the given variant.
macro_rules! find_attribute {
    ($attributes:expr, $variant:path) => {
        $attributes.iter().find_map(|attribute| match attribute {
            $variant(value) => Some(value),
            _ => None,
        })
    };
}
use find_attribute;

/// A table that has a chain of type `nat` on the prerouting hook.
pub struct NatTable {
    family: Family,
    prerouting_chains: Vec<String>,
    /// The rules of each chain, and the elements of each set that they use, by name.
    chains: BTreeMap<String, Vec<Vec<Expressions>>>,
    sets: BTreeMap<String, Vec<SetElement>>,
}

struct SetElement {
    key: Vec<u8>,
    /// The inclusive upper bounds, in a set of concatenated ranges.
    key_end: Option<Vec<u8>>,
    /// In a set of simple ranges, marks the first key after a range.
    is_interval_end: bool,
    data: Option<DataAttribute>,
}

pub struct Nftables(Netlink);

impl Nftables {
    pub fn open(namespace: &Namespace) -> io::Result<Self> {
        Netlink::open(namespace, libc::NETLINK_NETFILTER).map(Self)
    }

    /// Returns a number that the kernel increments at each change of the rule set.
    pub fn read_generation(&mut self) -> io::Result<u32> {
        let request = NfTablesMessage::GetGen(GenMessage { attributes: Vec::new() });
        match self.0.send_request(build_message(Family::Unspec, request))?.inner {
            NetfilterMessageInner::NfTables(NfTablesMessage::NewGen(reply)) => {
                find_attribute!(reply.attributes, GenAttribute::Id).copied()
            }
            _ => None,
        }
        .ok_or_else(|| io::Error::other("the reply has no generation id"))
    }

    pub fn list_nat_tables(&mut self) -> io::Result<Vec<NatTable>> {
        let mut tables = Vec::new();
        for family in [Family::Inet, Family::IPv4, Family::IPv6] {
            for (name, prerouting_chains) in self.list_prerouting_chains(family)? {
                let chains = self.list_rules(family, &name)?;
                let set_names = chains.values().flatten().flatten().filter_map(|it| match it {
                    Expressions::Lookup(lookup) => find_attribute!(lookup, Lookup::Set),
                    _ => None,
                });
                let mut sets = BTreeMap::new();
                for set_name in set_names.collect::<BTreeSet<_>>() {
                    sets.insert(set_name.clone(), self.list_elements(family, &name, set_name)?);
                }
                tables.push(NatTable { family, prerouting_chains, chains, sets });
            }
        }
        Ok(tables)
    }

    /// Returns the prerouting NAT chains of each table that is not dormant.
    fn list_prerouting_chains(
        &mut self,
        family: Family,
    ) -> io::Result<BTreeMap<String, Vec<String>>> {
        let prerouting = Hook::Number(HookNumber::Inet(InetHookNumber::PreRouting));
        let mut tables = BTreeMap::<_, Vec<_>>::new();
        let request = NfTablesMessage::GetChain(ChainMessage { attributes: Vec::new() });
        self.run_dump(family, request, |reply| {
            if let NfTablesMessage::NewChain(ChainMessage { attributes }) = reply
                && find_attribute!(attributes, ChainAttribute::Type).is_some_and(|it| it == "nat")
                && let Some(hook) = find_attribute!(attributes, ChainAttribute::Hook)
                && hook.contains(&prerouting)
                && let Some(table) = find_attribute!(attributes, ChainAttribute::Table)
                && let Some(name) = find_attribute!(attributes, ChainAttribute::Name)
            {
                tables.entry(table.clone()).or_default().push(name.clone());
            }
        })?;
        let request = NfTablesMessage::GetTable(TableMessage { attributes: Vec::new() });
        self.run_dump(family, request, |reply| {
            if let NfTablesMessage::NewTable(TableMessage { attributes }) = reply
                && let Some(flags) = find_attribute!(attributes, TableAttribute::Flags)
                && flags.contains(TableFlags::Dormant)
                && let Some(name) = find_attribute!(attributes, TableAttribute::Name)
            {
                tables.remove(name);
            }
        })?;
        Ok(tables)
    }

    fn list_rules(
        &mut self,
        family: Family,
        table: &str,
    ) -> io::Result<BTreeMap<String, Vec<Vec<Expressions>>>> {
        let mut chains = BTreeMap::<_, Vec<_>>::new();
        let attributes = vec![RuleAttribute::Table(table.to_owned())];
        self.run_dump(family, NfTablesMessage::GetRule(RuleMessage { attributes }), |reply| {
            if let NfTablesMessage::NewRule(RuleMessage { attributes }) = reply
                && let Some(chain) = find_attribute!(attributes, RuleAttribute::Chain)
                && let Some(list) = find_attribute!(attributes, RuleAttribute::Expressions)
            {
                let expressions = iter_list(list)
                    .filter_map(|it| find_attribute!(it, ExpressionAttribute::Data).cloned());
                chains.entry(chain.clone()).or_default().push(expressions.collect());
            }
        })?;
        Ok(chains)
    }

    fn list_elements(
        &mut self,
        family: Family,
        table: &str,
        set: &str,
    ) -> io::Result<Vec<SetElement>> {
        let mut elements = Vec::new();
        let attributes =
            vec![SetElementList::Table(table.to_owned()), SetElementList::Set(set.to_owned())];
        let request = NfTablesMessage::GetSetElement(SetElementMessage { attributes });
        self.run_dump(family, request, |reply| {
            if let NfTablesMessage::NewSetElement(SetElementMessage { attributes }) = reply
                && let Some(list) = find_attribute!(attributes, SetElementList::Elements)
            {
                elements.extend(iter_list(list).filter_map(parse_element));
            }
        })?;
        Ok(elements)
    }

    fn run_dump(
        &mut self,
        family: Family,
        request: NfTablesMessage,
        mut handle_reply: impl FnMut(NfTablesMessage),
    ) -> io::Result<()> {
        self.0.run_dump(build_message(family, request), |reply| {
            if let NetfilterMessageInner::NfTables(message) = reply.inner {
                handle_reply(message);
            }
        })
    }
}

fn build_message(family: Family, request: NfTablesMessage) -> NetfilterMessage {
    NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), request)
}

fn iter_list<T>(list: &[ListAttribute<T>]) -> impl Iterator<Item = &[T]> {
    list.iter().filter_map(|item| match item {
        ListAttribute::Element(attributes) => Some(&attributes[..]),
        _ => None,
    })
}

fn parse_element(attributes: &[SetElementAttribute]) -> Option<SetElement> {
    let DataAttribute::Value(key) = find_attribute!(attributes, SetElementAttribute::Key)? else {
        return None;
    };
    let key_end = find_attribute!(attributes, SetElementAttribute::KeyEnd);
    let flags = find_attribute!(attributes, SetElementAttribute::Flags);
    Some(SetElement {
        key: key.clone(),
        key_end: key_end.and_then(|nested| read_bytes(nested, NFTA_DATA_VALUE)),
        is_interval_end: flags.is_some_and(|flags| flags.contains(SetElementFlags::IntervalEnd)),
        data: find_attribute!(attributes, SetElementAttribute::Data).cloned(),
    })
}

/// Returns the value of the attribute of type `kind`, for expressions that the library leaves raw.
fn read_bytes(attributes: &[DefaultNla], kind: u16) -> Option<Vec<u8>> {
    let attribute = attributes.iter().find(|it| it.kind() & libc::NLA_TYPE_MASK as u16 == kind)?;
    let mut bytes = vec![0; attribute.value_len()];
    attribute.emit_value(&mut bytes);
    Some(bytes)
}

fn read_u32(attributes: &[DefaultNla], kind: u16) -> Option<u32> {
    Some(u32::from_be_bytes(read_bytes(attributes, kind)?.try_into().ok()?))
}
