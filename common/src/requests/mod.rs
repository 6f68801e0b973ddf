//! Request accounting: counts a service's requests from the TCP segments on its established
//! sockets, without parsing the application protocol.
//!
//! | Event | Observed as |
//! |---|---|
//! | A request starts | new inbound payload on an idle connection |
//! | It completes | the first outbound payload after that |
//! | It is abandoned | the client's FIN or RST before that |
//! | It is discarded | the server's FIN or RST before that |

mod connection;
mod delay;
pub mod histogram;
mod segment;
mod stats;
mod tls;

pub use self::{
    connection::{Connection, Tracker},
    delay::MAX_DELAY,
    segment::Segment,
    stats::{AGE_LIMIT, AGE_TICK, RequestStats},
};
