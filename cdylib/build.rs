//! Link options of `libferroce.so`.

#[path = "../tools/lib/sysroot.rs"]
mod sysroot;

fn main() {
    sysroot::main();
    // libibverbs keeps pointers into a provider for good, so `dlclose` must leave it mapped.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    // Whichever name it was loaded under, `dlopen` then finds it by this one.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libferroce.so");
    // Tests also link this source into their programs, where it must not define functions of the C library.
    println!("cargo::rustc-cfg=shared_library");
}
