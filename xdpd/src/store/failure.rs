//! The store's internal errors, before they are turned into messages for the user.

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Sqlite(#[from] rusqlite::Error),
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error("{0}")]
    Content(String),
}

pub type StoreResult<T> = std::result::Result<T, Failure>;
