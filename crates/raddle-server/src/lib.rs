//! An OpenAI-compatible HTTP server for Raddle's engine.
