//! Keeps the programs on the interfaces, and the redirect targets in their maps.

mod attachments;
mod create;
mod goal;
mod hooks;
mod links;
mod routing;
mod switch;
mod wiring;

pub use attachments::Attachments;
pub use goal::Goal;
pub use links::{Link, Role, check_layout, clean_up, pinned_devices};
pub use switch::{Destination, Target};
pub use wiring::Wiring;
