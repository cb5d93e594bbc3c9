//! Link options of `libferroce.so`.

fn main() {
    // libibverbs keeps pointers into a provider for good, so `dlclose` must leave it mapped.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    // Whichever name it was loaded under, `dlopen` then finds it by this one.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libferroce.so");
}
