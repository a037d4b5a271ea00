//! `xdpctl export`

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use xdpd_proto::v1::{ExportRequest, ExportResponse};

use crate::client::Client;
use crate::failure::{Failure, Result};
use crate::output::Output;

/// Nothing is printed or replaced until the whole export has arrived.
pub async fn run(mut client: Client, output: Output, lists: Option<PathBuf>) -> Result {
    let dir = lists.map(std::path::absolute).transpose()?;
    let lists_dir = dir.as_ref().map(|dir| dir.display().to_string()).unwrap_or_default();
    let mut stream = client.export(ExportRequest { lists_dir }).await?.into_inner();
    let (mut config, mut files) = (String::new(), BTreeMap::<PathBuf, File>::new());
    let draft = |path: &Path| path.with_added_extension("part");
    let failed = |path: &Path, cause| Failure::cannot("write", path, cause);
    while let Some(ExportResponse { file, text }) = stream.message().await? {
        if file.is_empty() {
            config += &text;
            continue;
        }
        let is_plain_name = Path::new(&file).file_name().is_some_and(|name| *name == *file);
        let Some(dir) = dir.as_ref().filter(|_| is_plain_name) else {
            let cause = format!("the daemon sent a file {file:?} that was not asked for");
            return Err(Failure::Failed(cause));
        };
        let path = dir.join(file);
        let file = match files.entry(path.clone()) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(place) => {
                let created = fs::create_dir_all(dir).and_then(|()| File::create(draft(&path)));
                place.insert(created.map_err(|cause| failed(&path, cause))?)
            }
        };
        file.write_all(text.as_bytes()).map_err(|cause| failed(&path, cause))?;
    }
    for path in files.keys() {
        fs::rename(draft(path), path).map_err(|cause| failed(path, cause))?;
    }
    Ok(output.show(&serde_json::json!({ "config": config }), |_| config.clone())?)
}
