//! Development commands, run as `cargo xtask COMMAND`. Each has its own module.

mod bench;
mod build_ebpf;
mod demo;
mod install;
mod package;
mod test;
mod vm;

use std::{env, panic, path::PathBuf, sync::LazyLock};

use anyhow::Result;
use clap::Parser;
use connshed_lab::programs::get_repository_root;
use xshell::Shell;

/// Read at startup, because building the workspace replaces the running executable.
static XTASK_PATH: LazyLock<PathBuf> =
    LazyLock::new(|| env::current_exe().expect("cannot read the executable's path"));

/// Development commands for connshed.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Overload a sample service, without connshed and then with it
    Demo,
    Test(test::Options),
    Bench(bench::Options),
    Package(package::Options),
    BuildEbpf(build_ebpf::Options),
}

fn main() -> Result<()> {
    build_ebpf::exec_compiler_if_wrapper()?;
    // The test library reports errors by panicking, with messages written for the user.
    panic::set_hook(Box::new(|panic| {
        eprintln!("Error: {}", panic.payload_as_str().unwrap_or("panicked"));
    }));
    LazyLock::force(&XTASK_PATH);
    let sh = Shell::new()?;
    sh.change_dir(get_repository_root());
    match Task::parse() {
        Task::Demo => demo::run_demo(&sh),
        Task::Test(options) => test::run_tests(&sh, &options),
        Task::Bench(options) => bench::run_benchmarks(&sh, &options),
        Task::Package(options) => package::build_packages(&sh, &options),
        Task::BuildEbpf(options) => build_ebpf::build_object(&sh, &options),
    }
}
