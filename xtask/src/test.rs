//! `cargo xtask test`: all required checks, on a machine that may have only Rust installed.

use anyhow::Result;
use connshed_lab::programs;
use xshell::{Shell, cmd};

use crate::{build_ebpf, install, vm};

/// The proxies to take from conda-forge, and the variables that pass their paths to the tests.
const CURRENT_RELEASES: [(&str, &str); 2] =
    [("nginx", "CURRENT_NGINX_BIN"), ("haproxy", "CURRENT_HAPROXY_BIN")];

/// Kernel tests that mostly wait, and measure no throughput.
const CONCURRENT_TESTS: [&str; 15] = [
    "a_blocked_reconciler",
    "a_hundred_restarts",
    "a_hung_pool",
    "a_killed_frozen",
    "a_wall_clock_step",
    "accounting::completed",
    "accounting::the_cgroup",
    "an_override_is",
    "an_unprivileged_user",
    "check_fails_only",
    "commands::set_",
    "environment::a",
    "environment::xdp",
    "nat::",
    "sustained_shedding",
];

/// Install missing packages, then run the lints, the unit tests and the kernel tests (as root)
#[derive(clap::Args)]
pub struct Options {
    /// Run only the tests whose names contain this, and no lints
    filter: Option<String>,
    /// Also run the slow tests, on a release build, with no margin for a noisy machine
    #[arg(long)]
    full: bool,
    /// Instead, test every hook on Debian's kernel in QEMU
    #[arg(long, conflicts_with_all = ["filter", "full"])]
    vm: bool,
}

pub fn run_tests(sh: &Shell, options: &Options) -> Result<()> {
    if options.vm {
        return vm::run_vm_tests(sh);
    }
    let build = if options.full { programs::RELEASE_BUILD } else { install::TEST_BUILD };
    install::prepare_machine(sh, install::ALL_PACKAGES, build)?;
    if options.full {
        install::install_debian_packages(sh, &["lintian"])?;
        install::install_debian_packages(sh, install::CONTAINER_PACKAGES)?;
    }
    if options.filter.is_none() {
        run_lints(sh)?;
    }

    let _agent = sh.push_env("CONNSHED_BIN", programs::get_agent_path());
    let _xtask = sh.push_env("XTASK_BIN", &*crate::XTASK_PATH);
    // Always `--workspace`: one package would unify features differently and recompile
    // dependencies.
    let create_test_command =
        || cmd!(sh, "cargo test --workspace --no-fail-fast").args(&options.filter);
    create_test_command().args(["--lib", "--bins"]).run()?;
    create_test_command().arg("--doc").run()?;
    let mut kernel_tests = create_test_command().args(["--test=*", "--", "--test-threads=1"]);
    if options.filter.is_none() && !options.full {
        let concurrent_tests = create_test_command().args(["--test=e2e", "--", "--test-threads=4"]);
        concurrent_tests.args(CONCURRENT_TESTS).env("CONNSHED_SHARE_MACHINE", "1").run()?;
        kernel_tests = kernel_tests.args(CONCURRENT_TESTS.map(|name| format!("--skip={name}")));
    }
    if options.full {
        kernel_tests = kernel_tests.arg("--include-ignored").env("CONNSHED_EXACT_TARGETS", "1");
        for (package, variable) in CURRENT_RELEASES {
            let test_name = format!("recipes_work_on_the_current_release_of_{package}");
            kernel_tests = match install::install_conda_package(sh, package) {
                Ok(program) => kernel_tests.env(variable, program),
                Err(error) => {
                    println!(
                        "test {test_name} ... ignored, conda-forge's {package} is unavailable: {error}"
                    );
                    kernel_tests.args(["--skip", &test_name])
                }
            };
        }
    }
    Ok(kernel_tests.run()?)
}

fn run_lints(sh: &Shell) -> Result<()> {
    cmd!(sh, "cargo fmt --all --check").run()?;
    cmd!(sh, "cargo fmt --check --manifest-path ebpf/Cargo.toml").run()?;
    cmd!(sh, "cargo clippy --workspace --all-targets -- -D warnings").run()?;
    build_ebpf::build_cargo_command(sh, "clippy")?.args(["--", "-D", "warnings"]).run()?;
    // Checks the agent as `cargo install` builds it, without the features that other packages
    // enable.
    cmd!(sh, "cargo check --package connshed").run()?;
    if !build_ebpf::has_pinned_compiler(sh) {
        let version = build_ebpf::RUSTC_VERSION;
        println!("check of the committed eBPF object ... skipped: it requires rustc {version}");
        return Ok(());
    }
    build_ebpf::build_object(sh, &build_ebpf::Options { check: true })
}
