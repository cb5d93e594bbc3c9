//! However libibverbs is loaded, and on whatever kernel, a program sees every device that it would without ferroce.

mod bundled;
mod old_kernel;
mod reset_page;
mod wheel;
