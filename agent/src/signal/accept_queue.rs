//! A service's accept queue, summed over its IPv4, IPv6 and `SO_REUSEPORT` listeners.

use std::time::Duration;

use crate::{config::ServiceId, controller::AcceptQueue, sys::diag::Listener, units::Timestamp};

/// The listeners that take a service's connections. `all` is in order of port.
pub fn select_listeners(service: &ServiceId, all: &[Listener]) -> Vec<Listener> {
    let first = all.partition_point(|listener| listener.local.port() < service.port);
    let on_port = || {
        all[first..].iter().take_while(|listener| listener.local.port() == service.port).copied()
    };
    let exact: Vec<_> =
        on_port().filter(|listener| service.matches_local_address(listener.local)).collect();
    // The kernel prefers a listener on the address itself.
    if exact.is_empty() {
        on_port().filter(|listener| listener.local.ip().is_unspecified()).collect()
    } else {
        exact
    }
}

/// A member of a `SO_REUSEPORT` group is hung if its queue has not fallen for this long, while
/// another's is a fraction of it.
const HANG_TIMEOUT: Duration = Duration::from_secs(1);

/// Remembers the last reading of each listener, and when its queue last fell or was empty.
#[derive(Debug, Default)]
pub struct AcceptQueueMeter(Vec<(Listener, Timestamp)>);

impl AcceptQueueMeter {
    /// `filtered` is how many SYNs the agent's own socket filter has dropped since the last
    /// reading. The kernel counts those among a listener's discards.
    pub fn read_queue(
        &mut self,
        now: Timestamp,
        listeners: &[Listener],
        filtered: u64,
    ) -> AcceptQueue {
        let earlier = std::mem::take(&mut self.0);
        let mut queue = AcceptQueue::default();
        for listener in listeners {
            let (before, mut progress_time) = earlier
                .iter()
                .copied()
                .find(|(old, _)| old.cookie == listener.cookie)
                .unwrap_or((*listener, now));
            if listener.depth == 0 || listener.depth < before.depth {
                progress_time = now;
            }
            self.0.push((*listener, progress_time));
            // No rate would drain it, and shedding for it would also shed for the other members.
            let is_much_shorter = |other: &Listener| {
                other.local == listener.local && other.depth < listener.depth / 4
            };
            if now >= progress_time + HANG_TIMEOUT && listeners.iter().any(is_much_shorter) {
                continue;
            }
            queue.depth += listener.depth;
            // The room in an IPv6 listener is of no use to a spike over IPv4.
            if listener.depth > 0 {
                queue.limit = queue.limit.saturating_add(listener.backlog);
            }
            // A listener discards packets for other reasons too, such as a bad checksum.
            if before.depth.max(listener.depth) > listener.backlog / 2 {
                queue.overflowed += u64::from(listener.drops.wrapping_sub(before.drops));
            }
        }
        if queue.depth == 0 {
            queue.limit = listeners.iter().map(|listener| listener.backlog).max().unwrap_or(0);
        }
        AcceptQueue { overflowed: queue.overflowed.saturating_sub(filtered), ..queue }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_listener(local: &str, cookie: u64, depth: u32, drops: u32) -> Listener {
        Listener {
            local: local.parse().unwrap(),
            depth,
            backlog: 128,
            drops,
            cookie,
            inode: 1,
            cgroup_id: None,
            is_transparent: false,
        }
    }

    #[test]
    fn an_address_has_its_own_listener_or_else_the_wildcard() {
        let all = [
            build_listener("0.0.0.0:79", 0, 0, 0),
            build_listener("0.0.0.0:80", 1, 0, 0),
            build_listener("192.0.2.1:80", 2, 0, 0),
        ];
        let cookies = |address: &str| {
            let id = ServiceId { port: 80, address: address.parse().ok(), netns: None };
            select_listeners(&id, &all).iter().map(|listener| listener.cookie).collect::<Vec<_>>()
        };
        assert_eq!(
            (cookies(""), cookies("192.0.2.1"), cookies("192.0.2.2")),
            (vec![1, 2], vec![2], vec![1])
        );
    }

    #[test]
    fn only_a_full_queue_overflows_and_the_count_may_wrap() {
        let mut meter = AcceptQueueMeter::default();
        let mut read = |depth, drops, filtered| {
            meter
                .read_queue(
                    Timestamp::ZERO,
                    &[build_listener("[::]:80", 1, depth, drops)],
                    filtered,
                )
                .overflowed
        };
        assert_eq!(read(0, u32::MAX - 20, 0), 0);
        assert_eq!(read(3, u32::MAX - 10, 0), 0);
        assert_eq!(read(129, 19, 5), 25);
    }
}
