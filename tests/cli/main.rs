//! The commands, the config file and the manual, as an operator meets them on the real binary.

#[path = "../support/mod.rs"]
mod support;

mod bench;
mod call;
mod demo;
mod explain;
mod init;
mod manual;
mod saved_files;
mod schema;
mod slips;
mod starter;
mod tables;
mod tools;
mod usage;
mod variables;
