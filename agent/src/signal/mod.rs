//! The sources of the controller's observations.
//!
//! The [`accept_queue`] and the kernel's [`requests`] accounting are cheap, and the control thread
//! reads them itself. Asking the service takes longer, so a [`poller`] does that on another thread,
//! and [`interpret`] converts its samples into readings.

pub(crate) mod accept_queue;
pub(crate) mod dial;
pub(crate) mod interpret;
mod pgbouncer;
pub(crate) mod poll_scheduler;
pub(crate) mod poller;
pub(crate) mod queue_model;
pub(crate) mod requests;
pub mod sample;
pub mod sampler;
mod scrape;
pub mod source;
#[cfg(test)]
mod test_support;
