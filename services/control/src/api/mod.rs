//! Control's gRPC methods, and the REST API and the console that are built on them.

pub mod grpc;
pub mod rest;
pub mod web;

mod sign_in;
