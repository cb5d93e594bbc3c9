//! Link options of `libferroce.so`.

fn main() {
    // libibverbs keeps pointers into a provider for good, so `dlclose` must leave it mapped.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
