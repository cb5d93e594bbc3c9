//! Link options of the programs that contain the rig.

fn main() {
    // libibverbs and the stock providers must find our stand-ins, as they would in a preloaded library.
    println!("cargo::rustc-link-arg=-Wl,--export-dynamic");
}
