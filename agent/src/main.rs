fn main() -> std::process::ExitCode {
    connshed::app::main()
}
