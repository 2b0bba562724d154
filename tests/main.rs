//! End-to-end tests of the `kiln` binary. They are one program, so that it is linked once.

#[cfg(all(feature = "cuda", target_os = "linux"))]
mod cuda;
mod data;
mod decoder;
mod devices;
mod encoder;
mod errors;
mod every_model;
mod golden;
mod hub;
mod peer;
mod resume;
mod support;
mod training;
