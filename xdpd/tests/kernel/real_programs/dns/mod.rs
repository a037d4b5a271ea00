//! NSD as the server, with Unbound and the clients of a real capture.

mod floods;
mod messages;
mod replay;
mod rules;
mod servers;
