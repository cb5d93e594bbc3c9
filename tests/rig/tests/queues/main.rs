//! The provider's queues against the device models, on every card.

mod addresses;
mod bad_cqes;
mod bad_input;
mod cleaning;
mod rings;
mod transfers;
