//! End-to-end tests of the built agent on the real kernel, which assert what clients observe.
//!
//! Tests that run several cases print one line of measurements for each; pass `--nocapture` to see
//! them. `CONNSHED_CASE=TEXT` selects the cases whose names contain `TEXT`. The ignored tests are
//! slow, and `cargo xtask test --full` runs them.

mod accounting;
mod adaptation;
mod alerts;
mod balancers;
mod commands;
mod delaying;
mod deployment;
mod environment;
mod failures;
mod nat;
mod no_harm;
mod normal_load;
mod overload;
mod packaging;
mod packets;
mod pooling;
mod priority;
mod protocols;
mod reporting;
mod scenario;
mod services;
mod signals;
mod stacks;
mod support;
mod untrusted_clients;
