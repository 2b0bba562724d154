//! End-to-end tests of the `kiln` binary. They are one program, so that it is linked once.

mod data;
mod devices;
mod errors;
mod golden;
mod hub;
mod peer;
mod resume;
mod support;
mod training;
