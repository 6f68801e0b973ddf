//! Sheds new TCP connections in the kernel before an overloaded service collapses.
//!
//! For each protected service, the daemon runs one feedback loop:
//!
//! ```text
//! signal ──Observation──▶ controller ──Decision──▶ datapath ──AdmissionPolicy──▶ eBPF ─┐
//!    ▲─────────────────────────── connection and request counters ─────────────────────┘
//! ```
//!
//! The modules below are layers, listed from the top. Each imports only from those after it, and
//! `cli` and `server` reach the daemon only through `api`.
//!
//! The library exists for the binary and the benchmarks. It is not a stable API.

pub mod app;

mod cli;
mod server;

mod daemon;

pub mod signal;

mod datapath;

mod controller;

mod api;

pub mod config;

mod sys;

pub mod units;

#[cfg(test)]
mod test_support;
