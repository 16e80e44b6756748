pub mod blobs;
pub mod secrets;
pub mod sweep;
