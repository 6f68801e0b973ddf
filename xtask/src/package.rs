//! `cargo xtask package`: builds a `.deb` and a tarball from the same directory tree.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use connshed_lab::programs;
use xshell::{Shell, cmd};

use crate::install;

const VERSION: &str = env!("CARGO_PKG_VERSION");
const MAINTAINER_NAME: &str = "The connshed authors";
/// Debian's format requires an address. The `.invalid` domain is reserved and receives no mail.
const PLACEHOLDER_EMAIL: &str = "maintainer@connshed.invalid";

/// Each packaged file or directory of the repository, and its destination directory.
const FILES: &[(&str, &str)] = &[
    ("agent/dist/connshed.toml", "etc/connshed"),
    ("agent/dist/systemd/connshed.service", "usr/lib/systemd/system"),
    ("agent/dist/systemd/netns.conf", "usr/share/connshed/drop-ins"),
    ("agent/dist/systemd/socket-filter.conf", "usr/share/connshed/drop-ins"),
    ("agent/dist/monitoring", "usr/share/connshed"),
    ("agent/dist/recipes", "usr/share/connshed"),
    ("README.md", "usr/share/doc/connshed"),
    ("CHANGELOG.md", "usr/share/doc/connshed"),
    ("LICENSE-APACHE", "usr/share/doc/connshed"),
    ("LICENSE-MIT", "usr/share/doc/connshed"),
    ("agent/dist/debian/copyright", "usr/share/doc/connshed"),
    ("docs", "usr/share/doc/connshed"),
];

const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "usr/share/bash-completion/completions/connshed"),
    ("fish", "usr/share/fish/vendor_completions.d/connshed.fish"),
    ("zsh", "usr/share/zsh/vendor-completions/_connshed"),
];

/// Build a .deb and a tarball (set DEBEMAIL to the maintainer's address)
#[derive(clap::Args)]
pub struct Options {
    /// The output directory
    #[arg(long, value_name = "DIR", default_value = "target/package")]
    output: PathBuf,
}

pub fn build_packages(sh: &Shell, Options { output }: &Options) -> Result<()> {
    install::install_debian_packages(sh, &["dpkg-dev"])?;
    let scratch = sh.create_temp_dir()?;
    let root = scratch.path().join("root");
    stage_files(sh, &root)?;
    sh.create_dir(output)?;
    let architecture = cmd!(sh, "dpkg --print-architecture").read()?;

    let tarball = output.join(format!("connshed-{VERSION}-linux-{architecture}.tar.gz"));
    cmd!(sh, "tar --create --gzip --owner=0 --group=0 --sort=name --file {tarball} --directory {root} etc usr").run()?;

    let depends = list_library_dependencies(sh, scratch.path())?;
    write_control_files(sh, &root, &architecture, &depends)?;
    Ok(cmd!(sh, "dpkg-deb --root-owner-group -Zgzip --build {root} {output}").run()?)
}

fn write_control_files(sh: &Shell, root: &Path, architecture: &str, depends: &str) -> Result<()> {
    cmd!(sh, "cp --recursive agent/dist/debian {root}/DEBIAN").quiet().run()?;
    sh.remove_path(root.join("DEBIAN/copyright"))?;
    let path = root.join("DEBIAN/control");
    let control = sh
        .read_file(&path)?
        .replace("@VERSION@", VERSION)
        .replace("@ARCHITECTURE@", architecture)
        .replace("@DEPENDS@", depends)
        .replace(MAINTAINER_NAME, &format_maintainer(sh));
    sh.write_file(&path, control)?;
    Ok(cmd!(sh, "chmod --recursive u=rwX,go=rX {root}/DEBIAN").quiet().run()?)
}

/// Returns the maintainer with the address in `$DEBEMAIL`, or else a placeholder address.
fn format_maintainer(sh: &Shell) -> String {
    let email = sh.var("DEBEMAIL").unwrap_or_else(|_| PLACEHOLDER_EMAIL.into());
    format!("{MAINTAINER_NAME} <{email}>")
}

/// Writes the Debian changelog, whose one entry refers to the project's own changelog.
fn write_changelog(sh: &Shell, root: &Path) -> Result<()> {
    let (maintainer, date) = (format_maintainer(sh), cmd!(sh, "date --rfc-email").read()?);
    let entry = format!(
        "connshed ({VERSION}) unstable; urgency=medium\n\n  \
         * See CHANGELOG.md in this directory.\n\n -- {maintainer}  {date}\n"
    );
    let path = root.join("usr/share/doc/connshed/changelog");
    sh.write_file(&path, entry)?;
    Ok(cmd!(sh, "gzip --best --no-name {path}").quiet().run()?)
}

fn stage_files(sh: &Shell, root: &Path) -> Result<()> {
    let agent = programs::get_agent_path();
    cmd!(sh, "install -D {agent} {root}/usr/bin/connshed").quiet().run()?;
    cmd!(sh, "strip {root}/usr/bin/connshed").quiet().run()?;
    write_changelog(sh, root)?;
    for (from, to) in FILES {
        let directory = sh.create_dir(root.join(to))?;
        cmd!(sh, "cp --recursive {from} {directory}").quiet().run()?;
    }
    for (shell, to) in COMPLETIONS {
        sh.write_file(root.join(to), cmd!(sh, "{agent} completions {shell}").read()? + "\n")?;
    }
    let manual = sh.create_dir(root.join("usr/share/man/man1"))?;
    cmd!(sh, "{agent} man-pages {manual}").quiet().run()?;
    cmd!(sh, "gzip --best --no-name --recursive {manual}").quiet().run()?;
    Ok(cmd!(sh, "chmod --recursive u=rwX,go=rX {root}").quiet().run()?)
}

/// Returns the `Depends` value for the shared libraries that the agent links to.
fn list_library_dependencies(sh: &Shell, scratch: &Path) -> Result<String> {
    // `dpkg-shlibdeps` requires a `debian/control` in its working directory.
    let _inside = sh.push_dir(scratch);
    sh.write_file("debian/control", "Source: connshed\n\nPackage: connshed\nArchitecture: any\n")?;
    let agent = programs::get_agent_path();
    let line = cmd!(sh, "dpkg-shlibdeps -O {agent}").ignore_stderr().read()?;
    Ok(line
        .strip_prefix("shlibs:Depends=")
        .context("dpkg-shlibdeps named no libraries")?
        .to_owned())
}
