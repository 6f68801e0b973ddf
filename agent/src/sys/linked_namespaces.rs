//! Finds the container that has a given address.
//!
//! The kernel assigns an id to each namespace that holds the peer of one of this namespace's
//! interfaces. Queries by that id require `CAP_NET_ADMIN`, and no access to other processes.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    net::IpAddr,
    os::{fd::AsRawFd, unix::fs::OpenOptionsExt},
    path::PathBuf,
};

use netlink_packet_route::{
    RouteNetlinkMessage,
    address::{AddressAttribute, AddressMessage},
    link::{LinkAttribute, LinkMessage},
    nsid::{NsidAttribute, NsidMessage},
};

use super::{Namespace, cgroup, interfaces::parse_local_address, netlink::Netlink};

/// Where `ip netns add`, Podman and CNI plugins mount namespaces.
const NAMED_NAMESPACE_DIRECTORY: &str = "/run/netns";

/// Returns a path for `--netns` to the linked namespace that has `address`.
pub fn find_namespace_path(namespace: &Namespace, address: IpAddr) -> io::Result<Option<PathBuf>> {
    let mut netlink = Netlink::open(namespace, libc::NETLINK_ROUTE)?;
    let Some(id) = list_linked_addresses(&mut netlink)?.remove(&address) else { return Ok(None) };
    let mut has_id = |selector: NsidAttribute| {
        let mut request = NsidMessage::default();
        request.attributes.push(selector);
        matches!(
            netlink.send_request(RouteNetlinkMessage::GetNsId(request)),
            Ok(RouteNetlinkMessage::NewNsId(reply)) if reply.attributes.contains(&NsidAttribute::Id(id))
        )
    };
    // A name is preferred because it stays valid when the container's process restarts.
    let entries = fs::read_dir(NAMED_NAMESPACE_DIRECTORY).into_iter().flatten().flatten();
    let named = entries.map(|entry| entry.path()).find(|path| {
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
        file.is_ok_and(|file| has_id(NsidAttribute::Fd(file.as_raw_fd() as u32)))
    });
    Ok(named.or_else(|| {
        let pid = iter_process_ids().find(|&pid| has_id(NsidAttribute::Pid(pid)))?;
        Some(format!("/proc/{pid}/ns/net").into())
    }))
}

/// Returns the namespace id for each address of each linked namespace.
fn list_linked_addresses(netlink: &mut Netlink) -> io::Result<BTreeMap<IpAddr, i32>> {
    let (mut ids, mut addresses) = (Vec::new(), BTreeMap::new());
    netlink.run_dump(RouteNetlinkMessage::GetLink(LinkMessage::default()), |reply| {
        if let RouteNetlinkMessage::NewLink(link) = reply {
            ids.extend(link.attributes.iter().find_map(|attribute| match attribute {
                LinkAttribute::LinkNetNsId(id) => Some(*id),
                _ => None,
            }));
        }
    })?;
    netlink.enable_dump_filters()?;
    for id in ids {
        let mut request = AddressMessage::default();
        request.attributes.push(AddressAttribute::TargetNetNsId(id));
        // This fails for a namespace that was deleted after the first dump.
        let _ = netlink.run_dump(RouteNetlinkMessage::GetAddress(request), |reply| {
            if let RouteNetlinkMessage::NewAddress(message) = reply {
                addresses.extend(parse_local_address(&message).map(|address| (address, id)));
            }
        });
    }
    Ok(addresses)
}

/// `ProtectProc=invisible` hides other users' processes in `/proc`, but not in the cgroup tree.
fn iter_process_ids() -> impl Iterator<Item = u32> {
    let processes = procfs::process::all_processes().into_iter().flatten().flatten();
    processes.map(|process| process.pid as u32).chain(cgroup::iter_process_ids())
}
