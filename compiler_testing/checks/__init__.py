"""The checks: assertions about compiled and exported code, and the engines behind them."""
