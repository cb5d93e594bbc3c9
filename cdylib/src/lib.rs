//! `libferroce.so`: the boundary between libibverbs and the driver.
//!
//! Nothing here is linked against libibverbs. A versioned import would tie the file to one release, so
//! [`host`] finds the library, and its layout, at run time.

mod api;
mod backends;
mod device;
mod direct;
mod host;
mod ops;
mod register;
mod slots;
