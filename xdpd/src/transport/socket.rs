//! The Unix socket. Access is controlled by the socket file's group.

use std::fs::{self, File, Permissions, TryLockError};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::net::{UnixListener, UnixSocket};
use tokio::sync::{Semaphore, mpsc};
use xdpd_policy::error::{Context, Result, bail};

use super::connection::{Connection, Peer};
use super::limiter;

const MAX_CONNECTIONS: usize = 256;

/// An exclusive lock on a socket path. Dropping it removes the socket.
pub struct SocketLock {
    path: PathBuf,
    _lock: File,
}

impl SocketLock {
    pub fn take(path: &Path) -> Result<Self> {
        let shown = path.display();
        let doing = format!("cannot use the socket {shown}");
        fs::create_dir_all(path.parent().unwrap_or(path)).context(&doing)?;
        let mut options = File::options();
        options.create(true).append(true).mode(0o600);
        let lock = options.open(path.with_added_extension("lock")).context(&doing)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                bail!(
                    Conflict,
                    "another xdpd is using {shown}; stop it, or give this one its own --socket"
                )
            }
            locked => locked.context(&doing)?,
        }
        match fs::symlink_metadata(path) {
            Ok(file) if file.file_type().is_socket() => fs::remove_file(path).context(&doing)?,
            Ok(_) => bail!(Refused, "{shown} exists and is not a socket; choose another --socket"),
            Err(_) => {}
        }
        Ok(Self { path: path.to_owned(), _lock: lock })
    }

    /// Sets the file permissions before it listens, so that nobody can connect until they are set.
    pub fn listen(&self) -> Result<UnixListener> {
        let listen = || {
            let socket = UnixSocket::new_stream()?;
            socket.bind(&self.path)?;
            fs::set_permissions(&self.path, Permissions::from_mode(0o660))?;
            socket.listen(1024)
        };
        listen().context(format_args!("cannot listen on {}", self.path.display()))
    }
}

impl Drop for SocketLock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Clients beyond the limit wait in the backlog.
pub async fn accept(listener: UnixListener, connections: mpsc::Sender<Connection>) {
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(permit) = permits.clone().acquire_owned().await {
        let (stream, _) = limiter::accept(|| listener.accept()).await;
        let Ok(credentials) = stream.peer_cred() else { continue };
        let peer = Peer::Local { uid: credentials.uid(), pid: credentials.pid() };
        if connections.send(Connection::new(stream, peer, permit)).await.is_err() {
            return;
        }
    }
}
