pub mod grpc;
pub mod rest;
pub mod web;
