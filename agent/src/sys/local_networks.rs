//! The destinations that a namespace delivers to its own sockets, as opposed to forwarding them.

use std::{
    collections::BTreeSet,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use ipnet::IpNet;
use netlink_packet_core::{NetlinkMessage, NetlinkPayload};
use netlink_packet_route::{
    AddressFamily, RouteNetlinkMessage,
    route::{RouteAddress, RouteAttribute, RouteMessage, RouteType},
    rule::{RuleAttribute, RuleMessage},
};
use netlink_sys::Socket;
use tokio::io::{Interest, unix::AsyncFd};

use super::{
    Namespace,
    netlink::Netlink,
    worker::{Task, Worker},
};

/// The minimum time between two notifications, so that a burst of changes causes few dumps.
const NOTIFICATION_INTERVAL: Duration = Duration::from_millis(50);
const MAX_MESSAGE_BYTES: usize = 4096;

/// Returns the prefixes of the `local` routes in every table: the interfaces' addresses, 127/8 and
/// AnyIP ranges.
///
/// A default route in a table that only marked packets use is excluded. TPROXY and Cilium install
/// one, and it applies only to packets that a firewall rule diverts to a transparent socket.
pub fn list_local_networks(namespace: &Namespace) -> io::Result<BTreeSet<IpNet>> {
    let mut netlink = Netlink::open(namespace, libc::NETLINK_ROUTE)?;
    netlink.enable_dump_filters()?;
    let mut networks = BTreeSet::new();
    for (family, unspecified) in [
        (AddressFamily::Inet, IpAddr::from(Ipv4Addr::UNSPECIFIED)),
        (AddressFamily::Inet6, Ipv6Addr::UNSPECIFIED.into()),
    ] {
        let mut request = RouteMessage::default();
        (request.header.address_family, request.header.kind) = (family, RouteType::Local);
        let mut routes = Vec::new();
        netlink.run_dump(RouteNetlinkMessage::GetRoute(request), |reply| match reply {
            // A kernel without IPv6 answers with the routes of every family.
            RouteNetlinkMessage::NewRoute(route) if route.header.address_family == family => {
                routes.extend(parse_route(&route, unspecified));
            }
            _ => {}
        })?;
        for (table, network) in routes {
            if network.prefix_len() > 0 || !is_selected_only_by_mark(&mut netlink, family, table) {
                networks.insert(network);
            }
        }
    }
    Ok(networks)
}

/// Returns the route's table and destination.
fn parse_route(route: &RouteMessage, mut address: IpAddr) -> Option<(u32, IpNet)> {
    let mut table = u32::from(route.header.table);
    for attribute in &route.attributes {
        match *attribute {
            RouteAttribute::Destination(RouteAddress::Inet(ip)) => address = ip.into(),
            RouteAttribute::Destination(RouteAddress::Inet6(ip)) => address = ip.into(),
            RouteAttribute::Table(id) => table = id,
            _ => {}
        }
    }
    Some((table, IpNet::new(address, route.header.destination_prefix_length).ok()?))
}

fn is_selected_only_by_mark(netlink: &mut Netlink, family: AddressFamily, table: u32) -> bool {
    let mut request = RuleMessage::default();
    request.header.family = family;
    let (mut rule_count, mut marked_count) = (0, 0);
    let result = netlink.run_dump(RouteNetlinkMessage::GetRule(request), |reply| {
        if let RouteNetlinkMessage::NewRule(RuleMessage { attributes, .. }) = reply
            && attributes.contains(&RuleAttribute::Table(table))
        {
            rule_count += 1;
            marked_count +=
                usize::from(attributes.iter().any(|it| matches!(it, RuleAttribute::FwMark(_))));
        }
    });
    result.is_ok() && rule_count > 0 && marked_count == rule_count
}

/// Subscribes to the changes that can affect [`list_local_networks`].
pub struct LocalNetworkWatcher {
    has_changed: Arc<AtomicBool>,
    _task: Task,
}

impl LocalNetworkWatcher {
    /// Calls `notify` on `worker` at the first change after each [`Self::take_change`].
    pub fn start_watching(
        namespace: &Namespace,
        worker: &Worker,
        notify: impl Fn() + Send + 'static,
    ) -> io::Result<Self> {
        let socket = namespace.run_inside(|| Socket::new(libc::NETLINK_ROUTE))?;
        socket.bind_auto()?;
        socket.set_nonblocking(true)?;
        for group in [
            libc::RTNLGRP_IPV4_ROUTE,
            libc::RTNLGRP_IPV6_ROUTE,
            libc::RTNLGRP_IPV4_RULE,
            libc::RTNLGRP_IPV6_RULE,
        ] {
            socket.add_membership(group)?;
        }
        let _context = worker.enter();
        #[expect(unsafe_code, reason = "tokio has no safe registration of a netlink socket")]
        // SAFETY: `Socket` owns its descriptor, and closes it only when it is dropped.
        let socket = unsafe { AsyncFd::register_with_interest(socket, Interest::READABLE) }?;
        let has_changed = Arc::new(AtomicBool::new(true));
        let flag = has_changed.clone();
        let task = worker.spawn(async move {
            while let Ok(mut guard) = socket.readable().await {
                guard.clear_ready();
                if drain_notifications(socket.get_ref()) && !flag.swap(true, SeqCst) {
                    notify();
                }
                tokio::time::sleep(NOTIFICATION_INTERVAL).await;
            }
        });
        Ok(Self { has_changed, _task: task })
    }

    /// Returns whether there was a change since the previous call. The first call returns `true`.
    pub fn take_change(&self) -> bool {
        self.has_changed.swap(false, SeqCst)
    }
}

/// Reads every queued notification, and returns whether any may concern a local route.
fn drain_notifications(socket: &Socket) -> bool {
    use RouteNetlinkMessage::{DelRoute, NewRoute};
    let (mut buffer, mut is_relevant) = (vec![0; MAX_MESSAGE_BYTES], false);
    loop {
        is_relevant |= match socket.recv(&mut buffer, 0) {
            Ok(length) => match NetlinkMessage::deserialize(&buffer[..length]).map(|it| it.payload)
            {
                Ok(NetlinkPayload::InnerMessage(NewRoute(route) | DelRoute(route))) => {
                    route.header.kind == RouteType::Local
                }
                _ => true,
            },
            // The socket's buffer overflowed, so notifications were lost.
            Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => true,
            Err(_) => return is_relevant,
        };
    }
}
