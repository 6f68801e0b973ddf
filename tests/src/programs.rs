//! Locates or builds the executables that the tests run.

use std::collections::BTreeSet;
use std::env;
use std::path::{self, Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Mutex, OnceLock, PoisonError};

use serde_json::Value;

/// Returns the root directory of the repository.
pub fn get_repository_root() -> &'static Path {
    let package_directory = Path::new(env!("CARGO_MANIFEST_DIR"));
    package_directory.parent().expect("the package directory is inside the repository")
}

pub const RELEASE_BUILD: &[&str] = &["--release", "--package=connshed"];

static AGENT_PATH: OnceLock<PathBuf> = OnceLock::new();

/// Returns `$CONNSHED_BIN`, or else builds the agent in release mode.
pub fn get_agent_path() -> &'static Path {
    build_agent(RELEASE_BUILD)
}

/// Like [`get_agent_path`], with the options `selection` of `cargo build`. The first call decides
/// which build the process uses.
pub fn build_agent(selection: &[&str]) -> &'static Path {
    AGENT_PATH.get_or_init(|| find_or_build("CONNSHED_BIN", "connshed", selection))
}

/// Returns the sample service: the binary that `cargo test` built, or else a new build.
pub fn get_sample_service_path() -> &'static Path {
    static PATH: OnceLock<PathBuf> = OnceLock::new();
    PATH.get_or_init(|| {
        // An integration test runs from a directory below the one that holds the package's binaries.
        let test_binary = env::current_exe().ok().filter(|path| !path.ends_with("xtask"));
        let directories = test_binary.iter().flat_map(|path| path.ancestors().skip(1));
        let mut candidates = directories.map(|directory| directory.join("sample-service"));
        // With the workspace's features, the dependencies are the ones that xtask has compiled.
        let selection = ["--workspace", "--bin=sample-service"];
        candidates
            .find(|path| path.is_file())
            .unwrap_or_else(|| build_executable("sample-service", &selection))
    })
}

/// Returns `$XTASK_BIN`, or else builds `xtask`.
pub fn get_xtask_path() -> &'static Path {
    static PATH: OnceLock<PathBuf> = OnceLock::new();
    PATH.get_or_init(|| find_or_build("XTASK_BIN", "xtask", &["--workspace", "--bin=xtask"]))
}

/// Compiles `tests/fixtures/NAME.go` against Debian's Go libraries, and returns the binary.
pub(crate) fn build_go_fixture(name: &str) -> PathBuf {
    compile_fixture(&format!("{name}.go"), |source, output| {
        let mut go = Command::new("go");
        go.envs([("GO111MODULE", "off"), ("GOPATH", "/usr/share/gocode"), ("CGO_ENABLED", "0")]);
        go.args(["build", "-o"]).args([output, source]);
        go
    })
}

/// Compiles `tests/fixtures/NAME.java`, and returns the directory of its classes.
pub(crate) fn build_java_fixture(name: &str, class_path: &str) -> PathBuf {
    compile_fixture(&format!("{name}.java"), |source, output| {
        let mut javac = Command::new("javac");
        javac.args(["-J-XX:TieredStopAtLevel=1", "-cp", class_path, "-d"]).args([output, source]);
        javac
    })
}

/// Runs the compiler that `create_command(source, output)` returns, once for each process.
fn compile_fixture(file_name: &str, create_command: impl Fn(&Path, &Path) -> Command) -> PathBuf {
    static COMPILED_PATHS: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
    let output = get_repository_root().join("target/fixtures").join(file_name).with_extension("");
    let mut compiled_paths = COMPILED_PATHS.lock().unwrap_or_else(PoisonError::into_inner);
    if !compiled_paths.contains(&output) {
        let mut command = create_command(&crate::service::get_fixture_path(file_name), &output);
        let status = command.status();
        let status = status.unwrap_or_else(|error| {
            panic!("{command:?}: {error}; {}", get_exit_code_hint(Some(127)))
        });
        assert!(status.success(), "{command:?} failed with {status}");
        compiled_paths.insert(output.clone());
    }
    output
}

/// Returns advice to append to an error message for the shell exit code `code`.
pub(crate) fn get_exit_code_hint(code: Option<i32>) -> &'static str {
    match code {
        Some(127) => "a program is missing; `cargo xtask test` installs the required packages",
        _ => "",
    }
}

fn find_or_build(variable: &str, name: &str, selection: &[&str]) -> PathBuf {
    match env::var_os(variable) {
        Some(path) => path::absolute(path).unwrap_or_else(|error| panic!("{variable}: {error}")),
        None => build_executable(name, selection),
    }
}

fn build_executable(name: &str, selection: &[&str]) -> PathBuf {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--quiet", "--message-format=json-render-diagnostics"]);
    cargo.args(selection).current_dir(get_repository_root());
    // Cargo sets these for the running package. Passing them on would rerun build scripts that
    // depend on them.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(&name);
        }
    }
    let output = cargo.stderr(Stdio::inherit()).output();
    let output = output.expect("cannot run cargo");
    assert!(output.status.success(), "{cargo:?} failed");
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    let mut executables =
        messages.flatten().filter_map(|message| message["executable"].as_str().map(PathBuf::from));
    executables.find(|path| path.ends_with(name)).unwrap_or_else(|| panic!("cargo built no {name}"))
}
