"""The operator of trees and forests that average the labels in each leaf."""
