pub mod access;
pub mod authority;
pub mod dispatch;
pub mod machines;
pub mod overview;
pub mod system;
