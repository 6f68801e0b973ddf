//! `cargo xtask test --vm`: the agent on Debian's kernel, in QEMU under software emulation.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use connshed_lab::programs;
use xshell::{Shell, cmd};

use crate::install;

const KERNEL: &str = "linux-image-cloud-amd64";
const MODULES: [&str; 3] = ["veth.ko", "inet_diag.ko", "tcp_diag.ko"];
/// The last line that `tests/fixtures/vm-init.sh` prints if every check passed.
const SUCCESS_LINE: &str = "vm test result: ok";

pub fn run_vm_tests(sh: &Shell) -> Result<()> {
    let packages = ["busybox-static", "cpio", "iproute2", "qemu-system-x86"];
    install::prepare_machine(sh, &[&packages], install::TEST_BUILD)?;
    let kernel = unpack_kernel(sh)?;
    let scratch = sh.create_temp_dir()?;
    let (root, initramfs) = (scratch.path().join("root"), scratch.path().join("initramfs"));
    sh.create_dir(root.join("bin"))?;
    sh.copy_file("tests/fixtures/vm-init.sh", root.join("init"))?;
    for module in MODULES {
        sh.copy_file(find_file(sh, &kernel, module)?, &root)?;
    }
    sh.copy_file("/bin/busybox", root.join("bin"))?;
    for (program, destination) in
        [(programs::get_agent_path(), "bin/connshed"), (Path::new("/bin/ip"), "ip")]
    {
        sh.copy_file(program, root.join(destination))?;
        for library in cmd!(sh, "ldd {program}")
            .read()?
            .split_whitespace()
            .filter(|word| word.starts_with('/'))
        {
            cmd!(sh, "cp --dereference --parents {library} {root}").quiet().run()?;
        }
    }
    let pack = "cd \"$0\" && find . | cpio --quiet --create --format=newc > \"$1\"";
    cmd!(sh, "sh -c {pack} {root} {initramfs}").quiet().run()?;

    let (image, arguments) = (find_file(sh, &kernel, "vmlinuz-*")?, "console=ttyS0 quiet panic=-1");
    let qemu = cmd!(
        sh,
        "timeout 600 qemu-system-x86_64 -accel tcg -m 1G -nic none -display none -serial stdio -no-reboot"
    );
    let console = qemu
        .arg("-kernel")
        .arg(image)
        .arg("-initrd")
        .arg(initramfs)
        .args(["-append", arguments])
        .read()?;
    println!("{console}");
    ensure!(console.contains(SUCCESS_LINE), "the tests in the virtual machine failed");
    Ok(())
}

/// Extracts the kernel package instead of installing it, so that the host's boot files are
/// unchanged.
fn unpack_kernel(sh: &Shell) -> Result<PathBuf> {
    let directory = sh.create_dir("target/vm")?;
    let _directory_guard = sh.push_dir(&directory);
    if !sh.path_exists("kernel") {
        eprintln!("Downloading {KERNEL} with apt-get");
        cmd!(sh, "apt-get update -qq").run()?;
        let depends = cmd!(sh, "apt-cache depends {KERNEL}").read()?;
        let package = depends
            .split_whitespace()
            .skip(1)
            .find(|word| word.starts_with("linux-image-"))
            .context("apt lists no image package for the cloud kernel")?;
        cmd!(sh, "apt-get download -qq {package}").run()?;
        let file = find_file(sh, &directory, &format!("{package}_*.deb"))?;
        cmd!(sh, "dpkg-deb --extract {file} partial").run()?;
        cmd!(sh, "mv partial kernel").run()?;
    }
    Ok(directory.join("kernel"))
}

fn find_file(sh: &Shell, directory: &Path, name: &str) -> Result<PathBuf> {
    let found = cmd!(sh, "find {directory} -name {name}").read()?;
    Ok(found.lines().next().with_context(|| format!("{KERNEL} has no {name}"))?.into())
}
