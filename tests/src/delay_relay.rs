//! A link with a fixed delay, made of two TAP devices, for kernels without netem.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};

use crate::address::{CLIENT_MAC, INTERFACE, SERVER_MAC};
use crate::{Namespace, system};

/// The longest time between checks of the stop flag.
const STOP_POLL_INTERVAL: Duration = Duration::from_millis(50);
const MAX_FRAME_SIZE: usize = 2048;

/// A thread on the client's core that forwards frames in both directions until dropped.
pub(crate) struct DelayRelay {
    is_stopped: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl DelayRelay {
    pub fn start_relay(server: &Namespace, client: &Namespace, one_way_delay: Duration) -> Self {
        let devices = [(server, SERVER_MAC), (client, CLIENT_MAC)].map(|(namespace, mac)| {
            let device = namespace.run_closure(|| system::create_tap_device(INTERFACE));
            let device =
                device.unwrap_or_else(|error| panic!("cannot create a TAP device: {error}"));
            namespace
                .run_script(&format!("ip link set {INTERFACE} address {mac} txqueuelen 10000"));
            device
        });
        let is_stopped = Arc::new(AtomicBool::new(false));
        let (core, stop_flag) = (client.get_core(), is_stopped.clone());
        let thread = thread::spawn(move || {
            core.pin_current_thread();
            forward_frames(&devices, one_way_delay, &stop_flag);
        });
        Self { is_stopped, thread: Some(thread) }
    }
}

impl Drop for DelayRelay {
    fn drop(&mut self) {
        self.is_stopped.store(true, Relaxed);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn forward_frames(devices: &[File; 2], delay: Duration, is_stopped: &AtomicBool) {
    // The delay is constant, so arrival order is also delivery order.
    let mut queue = VecDeque::<(Instant, &File, Vec<u8>)>::new();
    let mut buffer = [0; MAX_FRAME_SIZE];
    while !is_stopped.load(Relaxed) {
        let timeout = queue.front().map_or(STOP_POLL_INTERVAL, |(delivery_time, ..)| {
            delivery_time.saturating_duration_since(Instant::now())
        });
        let mut descriptors = devices.each_ref().map(|device| PollFd::new(device, PollFlags::IN));
        // After `EINTR` the loop polls again.
        let _ = poll(&mut descriptors, timeout.try_into().ok().as_ref());
        for (mut source, destination) in [(&devices[0], &devices[1]), (&devices[1], &devices[0])] {
            while let Ok(length @ 1..) = source.read(&mut buffer) {
                queue.push_back((Instant::now() + delay, destination, buffer[..length].to_vec()));
            }
        }
        let now = Instant::now();
        while let Some((_, mut destination, frame)) = queue.pop_front_if(|(time, ..)| *time <= now)
        {
            // The write fails while the device is down, which loses the frame as a real link would.
            let _ = destination.write(&frame);
        }
    }
}
