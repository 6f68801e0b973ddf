//! The agent's control socket and HTTP server. Each has stated limits, and neither runs on the
//! control thread.

pub mod control;
pub mod http;
mod metrics;
