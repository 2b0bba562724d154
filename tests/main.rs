//! End-to-end tests of the `kiln` binary. They are one program, so that it is linked once.

mod cluster;
#[cfg(all(feature = "cuda", target_os = "linux"))]
mod cuda;
#[cfg(unix)]
mod dashboard;
mod data;
mod decoder;
mod devices;
mod encoder;
mod errors;
mod every_model;
mod golden;
mod hub;
#[cfg(unix)]
mod manual;
mod outside;
mod peer;
mod reports;
mod resume;
mod steps;
mod support;
mod training;
