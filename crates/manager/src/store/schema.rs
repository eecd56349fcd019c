//! The database's tables, and how an older database is brought up to them.

use rusqlite::Connection;

use super::Error;

/// "gpup", which marks the file as ours.
const APPLICATION_ID: u32 = 0x6770_7570;

/// A database of version N has had the first N of these. Add to the end, and never change one.
pub const MIGRATIONS: &[&str] = &["
    CREATE TABLE singles (key TEXT PRIMARY KEY, record TEXT NOT NULL);
    CREATE TABLE tokens (id TEXT PRIMARY KEY, record TEXT NOT NULL);
    CREATE TABLE quotas (user TEXT PRIMARY KEY, thousandths INTEGER NOT NULL);
    CREATE TABLE nodes (name TEXT PRIMARY KEY, record TEXT NOT NULL);
    CREATE TABLE leases (id TEXT PRIMARY KEY, record TEXT NOT NULL);
    CREATE TABLE usage (
        ended_ms INTEGER NOT NULL,
        lease TEXT NOT NULL,
        user TEXT NOT NULL,
        started_ms INTEGER NOT NULL,
        gpus REAL NOT NULL,
        record TEXT NOT NULL,
        PRIMARY KEY (ended_ms, lease)
    );
    CREATE TABLE history (time INTEGER PRIMARY KEY, record TEXT NOT NULL);
", "
    -- No table changes. An older manager would ignore nodes' reservations, and lease their devices itself.
"];

/// It applies all that are missing or none, and writes nothing to a database that it refuses.
pub fn migrate(connection: &mut Connection, migrations: &[&str]) -> Result<(), Error> {
    let transaction = connection.transaction()?;
    let (application, found, tables): (i64, usize, u32) = transaction.query_row(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)
         FROM pragma_application_id, pragma_user_version",
        [],
        |row| row.try_into(),
    )?;
    if application != i64::from(APPLICATION_ID) && (application, found, tables) != (0, 0, 0) {
        return Err(Error::Foreign);
    }
    let known = migrations.len();
    let missing = migrations.get(found..).ok_or(Error::Newer { found, known })?;
    if !missing.is_empty() {
        missing.iter().try_for_each(|migration| transaction.execute_batch(migration))?;
        transaction.pragma_update(None, "application_id", APPLICATION_ID)?;
        transaction.pragma_update(None, "user_version", known)?;
    }
    Ok(transaction.commit()?)
}
