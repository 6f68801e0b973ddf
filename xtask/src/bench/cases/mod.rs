//! Every case, in the order in which they run.

mod cost;
mod fairness;
mod fleet;
mod peers;
mod signals;
mod soak;
mod spikes;
mod traffic;
mod workloads;
mod xdp;

use super::Case;

pub(super) const ALL: &[Case] = &[
    peers::SWEEP,
    peers::SLOWDOWN,
    traffic::TRAFFIC,
    traffic::BURST,
    cost::SHED_CPU,
    xdp::XDP,
    cost::HEALTHY,
    cost::FOOTPRINT,
    spikes::FIRST_SPIKE,
    spikes::SPIKE,
    spikes::RETRY_STORM,
    signals::STACKS,
    signals::SIGNALS,
    fairness::FAIRNESS,
    fleet::FLEET,
    fleet::SLOW_INSTANCE,
    fleet::COLD_INSTANCE,
    workloads::WIDE,
    fleet::FLEET_LONG,
    soak::SOAK,
];
