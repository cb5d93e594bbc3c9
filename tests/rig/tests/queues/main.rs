//! The provider's queues against the device models, on every card.

mod addresses;
mod bad_cqes;
mod bad_input;
mod cleaning;
mod protection;
mod rings;
mod transfers;
// valgrind cannot run inside qemu-user, which is where the aarch64 build is tested.
#[cfg(target_arch = "x86_64")]
mod valgrind;
