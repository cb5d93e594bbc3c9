//! A program exports only what the libraries that it links ask for, and libibverbs is loaded later.

fn main() {
    // Without the emulator's, providers would ask the machine's own neighbour table for a peer's MAC.
    println!("cargo::rustc-link-arg-bins=-Wl,--export-dynamic-symbol=ibv_resolve_eth_l2_from_gid");
}
