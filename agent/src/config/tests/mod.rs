mod file;
mod sources;
