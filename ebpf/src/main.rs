//! One entry point for each hook. A shedding hook extracts the new connection from its context,
//! calls [`Arrival::decide_admission`](connshed_common::admission::Arrival::decide_admission), and
//! applies the verdict. Wherever a program returns early with `?`, the packet passes.

#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

mod accounting;
mod context;
mod maps;
mod service;
mod sk_lookup;
mod socket_filter;
mod xdp;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects a program that can get here.
    loop {}
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
