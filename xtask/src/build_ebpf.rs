//! `cargo xtask build-ebpf`: rebuilds the committed eBPF object, reproducibly from any directory.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::{env, fs, process};

use anyhow::{Context, Result, ensure};
use connshed_lab::programs::get_repository_root;
use object::build::elf::{Builder, SectionData};
use object::elf::SHT_STRTAB;
use xshell::{Cmd, Shell, cmd};

/// The compiler that produced the committed object. Another version generates different bytes.
pub const RUSTC_VERSION: &str = "1.100.1";
const LINKER_VERSION: &str = "0.13.0";
const TARGET: &str = "bpfel-unknown-none";
const OBJECT: &str = "agent/src/datapath/connshed.bpf.o";
const TARGET_DIRECTORY: &str = "target/ebpf";
/// Set while cargo runs this program as its `RUSTC_WRAPPER`.
const WRAPPER_VARIABLE: &str = "XTASK_AS_COMPILER";

/// Compile the kernel programs into the object that the agent embeds
#[derive(clap::Args)]
pub struct Options {
    /// Change nothing; fail if the committed object differs from what the sources produce
    #[arg(long)]
    pub check: bool,
}

pub fn build_object(sh: &Shell, options: &Options) -> Result<()> {
    ensure!(
        has_pinned_compiler(sh),
        "the object is built with rustc {RUSTC_VERSION}; run `cargo +{RUSTC_VERSION} xtask ...`"
    );
    let linker = format!("-Clinker={}", install_linker(sh)?.display());
    build_cargo_command(sh, "rustc")?
        .args(options.check.then_some("--locked"))
        // Per-socket storage maps require BTF.
        .args(["--", &linker, "-Clink-arg=--btf"])
        .run()?;
    let linked = format!("{TARGET_DIRECTORY}/{TARGET}/release/connshed-ebpf");
    let built = strip_dwarf(&sh.read_binary_file(linked)?)?;
    if sh.read_binary_file(OBJECT).is_ok_and(|committed| committed == built) {
        println!("{OBJECT} is up to date");
        return Ok(());
    }
    ensure!(
        !options.check,
        "{OBJECT} differs from its sources; run `cargo xtask build-ebpf` and commit the result"
    );
    sh.write_file(OBJECT, &built)?;
    println!("wrote {OBJECT} ({} bytes)", built.len());
    Ok(())
}

/// Returns a cargo subcommand for the eBPF crate, with the target and flags that it needs.
pub fn build_cargo_command<'a>(sh: &'a Shell, subcommand: &str) -> Result<Cmd<'a>> {
    if !find_sysroot(sh)?.join("lib/rustlib/src/rust/library/core").exists() {
        eprintln!("Installing rust-src with rustup");
        cmd!(sh, "rustup component add rust-src").run()?;
    }
    let mut flags = [
        // The programs read no registers, so one object serves every little-endian machine.
        "--cfg=bpf_target_arch=\"x86_64\"",
        // For atomic compare-and-exchange.
        "-Ctarget-cpu=v3",
    ]
    .map(String::from)
    .to_vec();
    for (from, to) in list_path_remappings(sh)? {
        flags.push(format!("--remap-path-prefix={}={to}", from.display()));
    }
    Ok(cmd!(sh, "cargo {subcommand} --release --target {TARGET}")
        .args(["--manifest-path", "ebpf/Cargo.toml"])
        .args(["--target-dir", TARGET_DIRECTORY, "-Zbuild-std=core"])
        // The target has no prebuilt `core`, and building one is still an unstable feature.
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .env("RUSTC_WRAPPER", &*crate::XTASK_PATH)
        .env(WRAPPER_VARIABLE, "1"))
}

/// Executes rustc, and does not return, if cargo started this process as its `RUSTC_WRAPPER`.
///
/// Cargo salts symbol names with a hash of the absolute path of any dependency outside the
/// workspace, as `common` is for the eBPF crate. The wrapper replaces that with the crate's version.
pub fn exec_compiler_if_wrapper() -> Result<()> {
    if env::var_os(WRAPPER_VARIABLE).is_none() {
        return Ok(());
    }
    let mut args: Vec<String> = env::args().skip(1).collect();
    if args.iter().any(|arg| arg == TARGET) {
        for salt in args.iter_mut().filter(|arg| arg.starts_with("metadata=")) {
            *salt = format!("metadata={}", env::var("CARGO_PKG_VERSION")?);
        }
    }
    let (rustc, args) = args.split_first().context("cargo named no compiler")?;
    Err(process::Command::new(rustc).args(args).exec()).context("cannot run rustc")
}

pub fn has_pinned_compiler(sh: &Shell) -> bool {
    let banner = cmd!(sh, "rustc --version").read();
    banner.is_ok_and(|banner| banner.split_whitespace().any(|word| word == RUSTC_VERSION))
}

/// Builds bpf-linker against rustc's own LLVM, unless that is done, and returns its path.
///
/// It has a private prefix, because a linker built for another LLVM cannot read this compiler's
/// bitcode. The prefix is the linker's rpath, so the symbolic links in it must stay.
fn install_linker(sh: &Shell) -> Result<PathBuf> {
    let prefix = find_cargo_home()?.join(format!("bpf-linker-{LINKER_VERSION}-{RUSTC_VERSION}"));
    let linker = prefix.join("bin/bpf-linker");
    if linker.exists() {
        return Ok(linker);
    }
    eprintln!("Installing bpf-linker {LINKER_VERSION} with cargo, in {}", prefix.display());
    let llvm = sh
        .read_dir(find_sysroot(sh)?.join("lib"))?
        .into_iter()
        .find(|path| path.to_string_lossy().contains("/libLLVM.so."))
        .context("the Rust toolchain has no libLLVM.so; install the toolchain with rustup")?;
    let libraries = sh.create_dir(prefix.join("lib"))?;
    cmd!(sh, "ln -sf {llvm} {libraries}").run()?;
    cmd!(sh, "ln -sf {llvm} {libraries}/libLLVM.so").run()?;
    // LLVM does the linker's work, so an optimised build gains nothing.
    cmd!(sh, "cargo install --locked --debug --root {prefix} bpf-linker@{LINKER_VERSION}")
        .env("LLVM_PREFIX", &prefix)
        .run()?;
    Ok(linker)
}

/// Removes the DWARF sections, from which the linker has already generated the BTF.
fn strip_dwarf(object: &[u8]) -> Result<Vec<u8>> {
    let mut elf = Builder::read(object)?;
    for section in &mut elf.sections {
        section.delete |= String::from_utf8_lossy(&section.name).contains(".debug_");
    }
    elf.delete_orphans();
    // LLVM keeps section names in the symbols' string table; the builder needs a separate one.
    let names = elf.sections.add();
    (names.name, names.sh_type) = (".shstrtab".into(), SHT_STRTAB);
    names.data = SectionData::SectionString;
    let mut stripped = Vec::new();
    elf.write(&mut stripped)?;
    Ok(stripped)
}

fn find_sysroot(sh: &Shell) -> Result<PathBuf> {
    Ok(cmd!(sh, "rustc --print sysroot").read()?.into())
}

fn find_cargo_home() -> Result<PathBuf> {
    env::var_os("CARGO_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cargo")))
        .context("cannot find cargo's home directory; set CARGO_HOME")
}

/// Each source directory, and its name in the object. The last match wins.
fn list_path_remappings(sh: &Shell) -> Result<Vec<(PathBuf, &'static str)>> {
    // A registry's directory exists once xtask's own dependencies have been fetched. Its name
    // contains the registry's host name, so the name is replaced too.
    let mut directories =
        vec![(get_repository_root().to_owned(), "/src"), (find_sysroot(sh)?, "/rust")];
    for registry in fs::read_dir(find_cargo_home()?.join("registry/src"))? {
        directories.push((registry?.path(), "/crates"));
    }
    Ok(directories)
}
