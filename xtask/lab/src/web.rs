//! Debian's nginx on the lab's loopback, for feeds to be fetched from.

use std::fs;
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;

use crate::{Background, Lab, binary, eventually};

/// An nginx that serves `www` in the lab's folder on port 80, at any loopback address.
pub struct Web {
    dir: PathBuf,
    _server: Background,
}

impl Web {
    /// Starts nginx, with `directives` added to its `server` block.
    pub fn start(lab: &Lab, directives: &str) -> Self {
        let dir = lab.dir().to_owned();
        fs::create_dir_all(dir.join("www")).unwrap();
        let folders = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path temp;"));
        let config = format!(
            "daemon off; master_process off; user root; pid nginx.pid; events {{}}
             http {{
                 {}
                 log_format brief '$server_addr $uri $status $http_x_token';
                 server {{ listen 80; root www; access_log requests brief; {directives} }}
             }}",
            folders.concat()
        );
        let mut nginx = Command::new(binary("debian/nginx/usr/sbin/nginx"));
        nginx.args(["-e", "stderr", "-p"]).arg(&dir).arg("-c").arg(lab.write("nginx.conf", config));
        let _server = Background::start(&mut nginx);
        eventually("nginx listens", || TcpStream::connect("127.0.0.1:80").is_ok());
        Self { dir, _server }
    }

    /// Replaces a file atomically. Also advances its modification time, since nginx derives the
    /// ETag from that.
    pub fn publish(&self, name: &str, contents: impl AsRef<[u8]>) {
        let (draft, path) = (self.dir.join("draft"), self.dir.join("www").join(name));
        fs::write(&draft, contents).unwrap();
        if let Ok(before) = fs::metadata(&path).and_then(|metadata| metadata.modified()) {
            let later = before + std::time::Duration::from_secs(1);
            fs::File::open(&draft).and_then(|file| file.set_modified(later)).unwrap();
        }
        fs::rename(draft, path).unwrap();
    }

    /// The requests so far, each as `SERVER_ADDRESS PATH STATUS X_TOKEN`.
    pub fn requests(&self) -> Vec<String> {
        fs::read_to_string(self.dir.join("requests")).unwrap().lines().map(Into::into).collect()
    }
}
