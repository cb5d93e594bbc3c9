//! `libferroce.so`: the boundary between libibverbs and the driver.
//!
//! Nothing here is linked against libibverbs. A versioned import would tie the file to one release, so
//! [`host`] finds the library's functions, and its layout, at run time.
//!
//! Each group of modules uses only the groups above it.

mod dynlink;
mod private_abi;
mod slots;

mod host;

mod context;

mod ops;

mod backends;

mod device;

mod api;
mod direct;
mod register;
